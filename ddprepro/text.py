"""Making other people's text safe to show, and wording counts and lists."""

import re
from collections.abc import Iterable

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))")
# Controls other than tab and newline, direction overrides, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    if text.isprintable():  # as nearly all is, and `check` asks this of every string that the probe writes
        return text
    return _UNPRINTABLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some_of(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def name_ranks(ranks: Iterable[int]) -> str:
    distinct = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in distinct:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    numbers = one_line(", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs), 100)
    return f"ranks {numbers}" if len(distinct) > 1 else f"rank {numbers}"
