"""Removing prefixes such as `[rank0]:` and timestamps from the lines of a log, and grouping the lines by rank."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ddprepro.diagnose.reading.traceback_frames import STACK_DUMP_HEADER

_RANK_LABEL = r"\[(?:rank|default)\d{1,6}\]:|\[\d{1,6},\d{1,6}\]<std(?:out|err)>:"
_LINE_BREAK = re.compile(rf"\r(?!$)|(?=\[)(?<!^)(?={_RANK_LABEL})")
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
_TRACEBACK_HEADER = "raceback (most"
_FRAME = re.compile(r"""File \\?["\u201c]|\.py(?::\d+,?)? in |Cell In ?\[""")


class LogLine(NamedTuple):
    """One line of a log without its prefixes. `offset` is the index of its text in the raw window."""

    text: str
    number: int
    offset: int
    rank: int | None
    level: str  # E, W, I or F, if torch's logger wrote the line


def read_lines(text: str, first_number: int) -> tuple[list[LogLine], bool]:
    """Return the lines of a text without their prefixes, grouped by rank and in the order they were written.

    Also return whether the text has its newest line first.
    """
    hosts = {"localhost"} | {
        match[1]
        for marker in re.finditer(r'Traceback \(|  File "', text)
        if (match := _HOST_BEFORE_TRACEBACK.search(text, max(0, marker.start() - 80), marker.end()))
    }
    lines = list(_strip_prefixes(text, first_number, hosts))
    is_reversed = _is_reversed(lines)
    return _group_by_rank(lines[::-1] if is_reversed else lines), is_reversed


def _strip_prefixes(text: str, first_number: int, hosts: set[str]) -> Iterator[LogLine]:
    """Yield the non-empty lines. A CR, or a rank's label in the middle of a line, also starts a new line.

    Spaces between two labels are only padding. `first_number` can be below 1; see `RawWindow.first_line`.
    """
    offset = 0
    for number, raw_line in enumerate(text.split("\n"), first_number):
        piece_offset = offset
        for piece in _LINE_BREAK.split(raw_line) if "\r" in raw_line or "[" in raw_line else [raw_line]:
            start, labels = _parse_prefixes(piece, hosts)
            rest = piece[start:].rstrip("\r")
            is_padding = rest.isspace() and piece_offset + len(piece) < offset + len(raw_line)
            if rest and not is_padding:
                rank = next((int(labels[key]) for key in ("rank", "mpi", "local_rank", "srun") if key in labels), None)
                level = labels.get("level") or labels.get("glog_level", "")
                yield LogLine(rest, max(1, number), piece_offset + start, rank, level)
            piece_offset += len(piece)
        offset += len(raw_line) + 1


def _parse_prefixes(piece: str, hosts: set[str]) -> tuple[int, dict[str, str]]:
    """Return the index at which a line's prefixes end, and the values in them, such as the rank.

    A word before a colon counts as a host name only if it contains a digit or is in `hosts`. Most such words are a part
    of the message, as in "error: ...".
    """
    start = 0
    labels: dict[str, str] = {}
    for _ in range(_MAX_PREFIXES):
        match = _PREFIX.match(piece, start)
        if not match:
            break
        if (host := match["host"]) and host not in hosts and not any(map(str.isdigit, host)):
            break
        if match.lastgroup:
            labels[match.lastgroup] = match[match.lastgroup]
        start = match.end()
    return start, labels


def _is_reversed(lines: list[LogLine]) -> bool:
    """Return True if the newest line is first, as in some log viewers. A traceback's header then follows a frame."""
    votes: set[int] = set()  # 1 if a header has a frame only before it, and -1 if it has one only after it
    by_rank = sorted(lines, key=lambda line: -1 if line.rank is None else line.rank)
    texts = ["", *(line.text for line in by_rank), ""]
    for before, text, after in zip(texts, texts[1:], texts[2:], strict=False):
        if (_TRACEBACK_HEADER in text or STACK_DUMP_HEADER in text) and not _FRAME.search(text):
            votes.add(bool(_FRAME.search(before)) - bool(_FRAME.search(after)))
    return 1 in votes and -1 not in votes


def _group_by_rank(lines: list[LogLine]) -> list[LogLine]:
    """Put each rank's lines together. A line with no rank may be wrapped text, so it stays with the line before it."""
    groups: dict[int | None, list[LogLine]] = {}
    current_rank = None
    for line in lines:
        if line.rank is not None or _TRACEBACK_HEADER in line.text:
            current_rank = line.rank
        groups.setdefault(current_rank, []).append(line)
    return [line for group in groups.values() for line in group]
