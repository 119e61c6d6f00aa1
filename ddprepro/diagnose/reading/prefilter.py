"""Scanning a log of any size quickly, to select the few windows that may contain an error.

The log is split into blocks. A block is selected if it contains a signature's message or a keyword, or is the last.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

from ddprepro.catalog.signature_phrase_matching import compile_message, letters_only
from ddprepro.diagnose.reading.open_logs import LogSource

BLOCK_CHARS = 2**15
MAX_FIRST_REPEATS = 12
_MAX_LAST_REPEATS = 16
_MAX_COPIES = 200_000  # finding this many takes as long as building a new automaton
_MAX_EXTRA_WINDOWS = 256
_MAX_EARLIER_BLOCKS = 256
_OVERLAP_CHARS = 512
_COLOUR = re.compile(r"\x1b\n?\[[0-?\n]{0,40}[@-~]")  # a hard line wrap may split a colour code
_BARE_COLOUR = re.compile(r"\[\d\d?(?:;\d{1,3}){0,9}m(?![a-z]?\])")  # a paste may lose the escape character
_ESCAPED_TEXT = re.compile(r"\\(?:n +File |n[\w.]{0,80}Error|u001b\[|x1b\[|u201[89cd])")
# An escaped newline becomes a carriage return, which breaks the line without changing the numbers of later lines.
_ESCAPES = {
    "\\\\": "\0",
    "\\n": "\r",
    "\\r": "\r",
    "\\t": " ",
    '\\"': '"',
    "\\u001b": "\x1b",
    "\\x1b": "\x1b",
    **dict.fromkeys(("\\u2018", "\\u2019"), "'"),
    **dict.fromkeys(("\\u201c", "\\u201d"), '"'),
    "\\u2013": "-",
    "\\u2502": "\u2502",
    "\0": "\\",
}


@dataclass(frozen=True)
class RawWindow:
    """One block of a log, together with the blocks before and after it.

    Only a message in `core`, which is the middle block and a small overlap, belongs to this window. A message outside
    it may lack its context.
    """

    source: LogSource
    source_index: int
    text: str
    first_line: int  # below 1 if the text starts in a long first line whose CRs were counted as line ends
    offset: int
    core: range
    is_last: bool
    earlier_blocks: tuple[str, ...] = ()  # the blocks before `text`

    def line_number(self, index: int) -> int:
        return max(1, self.first_line + self.text.count("\n", 0, index))

    def with_earlier_lines_of(self, ranks: set[int]) -> "RawWindow":
        """Extend the window with earlier lines of these ranks. Other lines are left empty, to keep the numbering."""
        prefix = re.compile(rf"(?:\[(?:rank|default)|\[\d+,|^ *)(?:{'|'.join(map(str, ranks))})(?:\][:<]|: )")
        lines = "".join(self.earlier_blocks).split("\n")
        added = "\n".join(line if prefix.search(line) else "" for line in lines)
        core = range(self.core.start + len(added), self.core.stop + len(added))
        first_line = self.first_line - len(lines) + 1
        offset = self.offset - len(added)
        return replace(self, text=added + self.text, first_line=first_line, offset=offset, core=core, earlier_blocks=())


class _FragmentFinder:
    """Finds which of a set of fragments are in a window, and counts their copies."""

    def __init__(self, fragments: set[bytes]) -> None:
        self._fragments = sorted(fragments)
        self._automaton = BytesAhoCorasick(self._fragments, implementation=Implementation.DFA)
        self.copies = 0

    def find(self, window: RawWindow) -> set[bytes]:
        letters = letters_only(window.text[window.core.start : window.core.stop])
        matches = self._automaton.find_matches_as_indexes(letters, overlapping=True)
        self.copies += len(matches)
        return {self._fragments[index] for index in set(map(itemgetter(0), matches))}


class Prefilter:
    """Selects the windows of a log that contain any of the given messages or keywords."""

    def __init__(self, messages: list[str], keywords: list[str]) -> None:
        self._messages = messages
        self._keywords = keywords
        self._repeats: Counter[bytes] = Counter()
        self._finder_of_rare: _FragmentFinder | None = None
        self.skipped_repeats = False

    @cached_property
    def _fragments(self) -> set[bytes]:
        fragments = {fragment for text in self._messages for fragment in compile_message(text).fragments()}
        return fragments | set(map(letters_only, self._keywords))

    @cached_property
    def _finder(self) -> _FragmentFinder:
        return _FragmentFinder(self._fragments)

    def _is_rare(self, fragment: bytes) -> bool:
        return self._repeats[fragment] <= MAX_FIRST_REPEATS

    def _find(self, window: RawWindow) -> set[bytes]:
        """Return the fragments in a window. In a log that is full of errors, stop searching for the frequent ones."""
        finder = self._finder_of_rare or self._finder
        if finder.copies > _MAX_COPIES:
            finder = self._finder_of_rare = _FragmentFinder(set(filter(self._is_rare, self._fragments)))
        return finder.find(window)

    def select(self, windows: Iterable[RawWindow], ranks_seen: Callable[[], int]) -> Iterator[RawWindow]:
        """Yield the windows that should be examined. They are not in the order of the log.

        A job can repeat a message without end. Its first copies show the cause, and its last copies show what stopped
        the job, so the windows between them are skipped. A window after which `ranks_seen()` has increased shows the
        failure on a new rank. Up to _MAX_EXTRA_WINDOWS such windows do not count as repeats.
        """
        extra_windows = 0
        last_repeats: deque[RawWindow] = deque(maxlen=_MAX_LAST_REPEATS)
        for window in windows:
            fragments = set() if window.is_last else self._find(window)
            self._repeats.update(fragments)
            if window.is_last or any(map(self._is_rare, fragments)):
                ranks_before = ranks_seen()
                yield window
                if extra_windows < _MAX_EXTRA_WINDOWS and ranks_seen() > ranks_before:
                    extra_windows += 1
                    self._repeats.subtract(fragments)
            elif fragments or self._finder_of_rare:
                self.skipped_repeats |= len(last_repeats) == _MAX_LAST_REPEATS
                last_repeats.append(replace(window, earlier_blocks=()))  # or each would hold megabytes
        yield from (window for window in last_repeats if self._finder.find(window))


class _Block(NamedTuple):
    """About BLOCK_CHARS characters of a log, without colour codes and escapes."""

    text: str
    next_line: int  # the number of the line that follows the block's last line end


def read_windows(sources: Iterable[LogSource]) -> Iterator[RawWindow]:
    for index, source in enumerate(sources):
        yield from _windows_of(source, index)


def _windows_of(source: LogSource, source_index: int) -> Iterator[RawWindow]:
    blocks = _blocks(source.chunks)
    block = next(blocks)
    before = ""
    offset = 0
    earlier: deque[str] = deque(maxlen=_MAX_EARLIER_BLOCKS)
    for after in chain(blocks, [None]):
        core = range(max(0, len(before) - _OVERLAP_CHARS), len(before) + len(block.text) + _OVERLAP_CHARS)
        text = before + block.text + (after.text if after else "")
        first_line = (after or block).next_line - text.count("\n")
        yield RawWindow(source, source_index, text, first_line, offset, core, after is None, tuple(earlier))
        if before:
            earlier.append(before)
        offset += len(before)
        before, block = block.text, after or block


def _split_evenly(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield pieces of similar size that end at a line end, or else at a space, and whether an LF has been read."""
    pending = ""
    has_lf = False
    for chunk in chunks:
        pending += chunk
        has_lf = has_lf or "\n" in chunk
        while len(pending) >= 2 * BLOCK_CHARS:
            line_end = pending.rfind("\n" if has_lf else "\r", BLOCK_CHARS // 2, BLOCK_CHARS)
            end = line_end + 1 or pending.rfind(" ", BLOCK_CHARS // 2, BLOCK_CHARS) + 1 or BLOCK_CHARS
            yield pending[:end], has_lf
            pending = pending[end:]
    yield pending, has_lf


def _blocks(chunks: Iterable[str]) -> Iterator[_Block]:
    """Yield the blocks of a log. CR ends a line only in a log with no LF; otherwise it redraws a progress bar."""
    line_ends: Counter[bool] = Counter()  # counted separately before and after the first LF
    for piece, has_lf in _split_evenly(chunks):
        text = _clean(piece if has_lf else piece.replace("\r", "\n"))
        line_ends[has_lf] += text.count("\n")
        yield _Block(text, line_ends[has_lf] + 1)


def _clean(text: str) -> str:
    """Remove NULs and colour codes, and unescape the lines that contain a traceback inside a JSON string."""
    text = text.replace("\0", "")
    if "\\" in text and _ESCAPED_TEXT.search(text):
        text = "\n".join(_unescape(line) if _ESCAPED_TEXT.search(line) else line for line in text.split("\n"))
    if "\x1b" in text:
        return _COLOUR.sub("", text)
    return _BARE_COLOUR.sub("", text) if "[0m" in text or "[39m" in text else text


def _unescape(line: str) -> str:
    for escape, character in _ESCAPES.items():
        line = line.replace(escape, character)
    return line
