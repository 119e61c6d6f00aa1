"""A stretch of log as lines without their prefixes, each rank's lines together and in the order written."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ddprepro.diagnose.reading.traceback_frames import DUMP_HEADER

_LABEL = r"\[(?:rank|default)\d{1,6}\]:|\[\d{1,6},\d{1,6}\]<std(?:out|err)>:"
_PIECE_BREAK = re.compile(rf"\r(?!$)|(?=\[)(?<!^)(?={_LABEL})")
_PREFIX = re.compile(
    r"""[ \t]{0,8}(?:
      \[rank(?P<rank>\d{1,6})\]:
    | \[default(?P<local_rank>\d{1,6})\]:
    | \[\d{1,6},(?P<mpi>\d{1,6})\]<std(?:out|err)>:
    | \[?\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?\]?:?
    | \[?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?\]?
    | (?P<srun>\d{1,6}):(?=\ |$)
    | \[(?P<level>[EWIF])\d{0,4}\ [^\]\n]{0,60}\.[ch]pp:\d{1,6}\]
    | (?P<glog_level>[EWIF])\d{4}\ \d\d:\d\d:[^\]\n]{0,150}:\d{1,6}\]
    | \([\w.]{1,80}\ pid=\d{1,9}[^)\n]{0,80}\)
    | (?P<host>[a-z0-9][\w.-]{0,62}):(?=\ |$)
    | E(?=\ {3})
    | >(?=\ |$)
    )""",
    re.VERBOSE,
)
_MAX_PREFIXES = 8
_HOST_BEFORE_TRACEBACK = re.compile(r'(?<![\w.-])([a-z][\w.-]{0,62}): (?:\[rank\d+\]: )?(?:Traceback \(|  File ")')
_HEADER = "raceback (most"
_FRAME = re.compile(r"""File \\?["\u201c]|\.py(?::\d+,?)? in |Cell In ?\[""")


class Line(NamedTuple):
    text: str
    number: int
    offset: int
    rank: int | None
    level: str  # E, W, I or F, where torch's logger wrote it


def read_lines(text: str, first_number: int) -> list[Line]:
    hosts = {"localhost"} | {
        found[1]
        for marker in re.finditer(r'Traceback \(|  File "', text)
        if (found := _HOST_BEFORE_TRACEBACK.search(text, max(0, marker.start() - 80), marker.end()))
    }
    lines = list(_stripped(text, first_number, hosts))
    return _grouped_by_rank(lines[::-1] if _is_reversed(lines) else lines)


def _stripped(text: str, first_number: int, hosts: set[str]) -> Iterator[Line]:
    offset = 0
    for number, whole in enumerate(text.split("\n"), first_number):
        within = offset
        for piece in _PIECE_BREAK.split(whole) if "\r" in whole or "[" in whole else [whole]:
            start, labels = _prefixes(piece, hosts)
            rest = piece[start:].rstrip("\r")
            is_padding = rest.isspace() and within + len(piece) < offset + len(whole)  # before a further label
            if rest and not is_padding:
                rank = next((int(labels[key]) for key in ("rank", "mpi", "local_rank", "srun") if key in labels), None)
                level = labels.get("level") or labels.get("glog_level", "")
                yield Line(rest, max(1, number), within + start, rank, level)  # see `first_line` of Window
            within += len(piece)
        offset += len(whole) + 1


def _prefixes(piece: str, hosts: set[str]) -> tuple[int, dict[str, str]]:
    """Where the text begins, and the labels before it."""
    start = 0
    labels: dict[str, str] = {}
    for _ in range(_MAX_PREFIXES):
        found = _PREFIX.match(piece, start)
        if not found:
            break
        # Most words before a colon are part of the message, as in "error: ...".
        if (host := found["host"]) and host not in hosts and not any(map(str.isdigit, host)):
            break
        if found.lastgroup:
            labels[found.lastgroup] = found[found.lastgroup]
        start = found.end()
    return start, labels


def _is_reversed(lines: list[Line]) -> bool:
    """Some log viewers put the newest line first: a stack's header then follows its first frame."""
    votes: set[int] = set()
    by_rank = sorted(lines, key=lambda line: -1 if line.rank is None else line.rank)
    texts = ["", *(line.text for line in by_rank), ""]
    for before, text, after in zip(texts, texts[1:], texts[2:], strict=False):
        if (_HEADER in text or DUMP_HEADER in text) and not _FRAME.search(text):
            votes.add(bool(_FRAME.search(before)) - bool(_FRAME.search(after)))
    return 1 in votes and -1 not in votes


def _grouped_by_rank(lines: list[Line]) -> list[Line]:
    """A line with no label may be the rest of a wrapped one, so it stays with the line before it."""
    groups: dict[int | None, list[Line]] = {}
    writer = None
    for line in lines:
        if line.rank is not None or _HEADER in line.text:
            writer = line.rank
        groups.setdefault(writer, []).append(line)
    return [line for group in groups.values() for line in group]
