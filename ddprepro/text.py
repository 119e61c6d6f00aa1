"""Text helpers that make a job's output safe to print, and that format counts, lists and ranks."""

import re
from collections.abc import Iterable

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))")
# Control characters except tab and newline, text direction overrides, and characters that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Remove terminal escape sequences, and replace other characters that are not safe to print."""
    if text.isprintable():  # the usual case; it must be fast, as `check` passes every string from the probe here
        return text
    return _UNPRINTABLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def one_line(text: str, limit: int = 300) -> str:
    """Return the text as one printable line of at most `limit` characters."""
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 step" or "3 steps"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def join_with_limit(names: list[str], most: int = 6, total: int = 0) -> str:
    """Join the first names with commas, and count the rest, as in "a, b and 3 more". `total` counts a longer list."""
    rest = (total or len(names)) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {rest} more" if rest else "")


def format_ranks(ranks: Iterable[int], limit: int = 100) -> str:
    """Return text such as "rank 1" or "ranks 0-3, 6", with at most `limit` characters of numbers."""
    distinct = sorted(set(ranks))
    ranges: list[list[int]] = []
    for rank in distinct:
        if ranges and rank == ranges[-1][-1] + 1:
            ranges[-1].append(rank)
        else:
            ranges.append([rank])
    numbers = one_line(", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in ranges), limit)
    return f"ranks {numbers}" if len(distinct) > 1 else f"rank {numbers}"
