"""The fast pass: picking, from a log of any size, the few stretches that deserve a close reading."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

from ddprepro.catalog.phrases import letters, message
from ddprepro.diagnose.reading.sources import Source

BLOCK = 2**15
# A job can repeat a message without end. Its first copies hold the cause, and its last ones what ended the job.
FIRST_REPEATS = 12
LAST_REPEATS = 2
# A repeat that shows the failure on more ranks is not counted as one, up to this many times.
_MAX_NEWS = 256
_EARLIER_BLOCKS = 256
_SEAM = 512
_COLOUR = re.compile(r"\x1b\n?\[[0-?\n]{0,40}[@-~]")  # a hard wrap may split one
_BARE_COLOUR = re.compile(r"\[\d\d?(?:;\d{1,3}){0,9}m(?![a-z]?\])")  # a paste lost the escape character
_ESCAPED_TEXT = re.compile(r"\\(?:n +File |n[\w.]{0,80}Error|u001b\[|x1b\[|u201[89cd])")
# An escaped newline becomes a carriage return, which breaks the line without changing the numbers of later ones.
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
class Window:
    """A block with its neighbours. Only messages inside `own` count: the others may lack their context."""

    source: Source
    source_index: int
    text: str
    first_line: int  # below 1 if the text starts in a first line whose CRs were taken for line ends
    offset: int
    own: range
    is_last: bool
    earlier: tuple[str, ...] = ()  # the blocks before `text`

    def with_earlier_lines_of(self, ranks: set[int]) -> "Window":
        """Other ranks' lines are left empty, which keeps the numbers of the rest."""
        label = re.compile(rf"(?:\[(?:rank|default)|\[\d+,|^ *)(?:{'|'.join(map(str, ranks))})(?:\][:<]|: )")
        lines = "".join(self.earlier).split("\n")
        before = "\n".join(line if label.search(line) else "" for line in lines)
        own = range(self.own.start + len(before), self.own.stop + len(before))
        first_line, offset = self.first_line - len(lines) + 1, self.offset - len(before)
        return replace(self, text=before + self.text, first_line=first_line, offset=offset, own=own, earlier=())


class Scanner:
    def __init__(self, messages: list[str], cues: list[str]) -> None:
        self._messages, self._cues = messages, cues
        self.skipped_repeats = False

    @cached_property
    def _automaton(self) -> BytesAhoCorasick:
        fragments = {fragment for text in self._messages for fragment in message(text).fragments()}
        return BytesAhoCorasick(sorted(fragments | set(map(letters, self._cues))), implementation=Implementation.DFA)

    def _fragments_in(self, window: Window) -> set[int]:
        own_letters = letters(window.text[window.own.start : window.own.stop])
        return set(map(itemgetter(0), self._automaton.find_matches_as_indexes(own_letters, overlapping=True)))

    def windows(self, sources: Iterable[Source], news: Callable[[], int]) -> Iterator[Window]:
        """`news` is a count that grows when a window was worth reading."""
        spare = _MAX_NEWS
        seen: Counter[int] = Counter()
        latest: dict[int, deque[Window]] = defaultdict(lambda: deque(maxlen=LAST_REPEATS))
        for index, source in enumerate(sources):
            for window in _every_window(source, index):
                fragments = set() if window.is_last else self._fragments_in(window)
                seen.update(fragments)
                if window.is_last or any(seen[fragment] <= FIRST_REPEATS for fragment in fragments):
                    known = news()
                    yield window
                    if spare and news() > known:
                        spare -= 1
                        seen.subtract(fragments)
                    continue
                window = replace(window, earlier=())  # which would hold megabytes for each
                for fragment in fragments:
                    latest[fragment].append(window)
        self.skipped_repeats = any(seen[fragment] > FIRST_REPEATS + LAST_REPEATS for fragment in latest)
        yield from {id(window): window for kept in latest.values() for window in kept}.values()


class _Block(NamedTuple):
    text: str
    next_line: int  # the number of the line that follows its last line end


def _every_window(source: Source, index: int) -> Iterator[Window]:
    blocks = _blocks(source.chunks)
    before, block, offset = "", next(blocks), 0
    earlier: deque[str] = deque(maxlen=_EARLIER_BLOCKS)
    for after in chain(blocks, [None]):
        own = range(max(0, len(before) - _SEAM), len(before) + len(block.text) + _SEAM)
        text = before + block.text + (after.text if after else "")
        first_line = (after or block).next_line - text.count("\n")
        yield Window(source, index, text, first_line, offset, own, after is None, tuple(earlier))
        earlier.extend([before] if before else [])
        offset += len(before)
        before, block = block.text, after or block


def _pieces(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield pieces of about one size that end at a line's end, or else at a space, and whether an LF has been read."""
    pending, has_lf = "", False
    for chunk in chunks:
        pending += chunk
        has_lf = has_lf or "\n" in chunk
        while len(pending) >= 2 * BLOCK:
            line_end = pending.rfind("\n" if has_lf else "\r", BLOCK // 2, BLOCK)
            cut = line_end + 1 or pending.rfind(" ", BLOCK // 2, BLOCK) + 1 or BLOCK
            yield pending[:cut], has_lf
            pending = pending[cut:]
    yield pending, has_lf


def _blocks(chunks: Iterable[str]) -> Iterator[_Block]:
    """CR ends a line only in a log that has no LF. In any other log, CR starts a progress bar's line again."""
    line_ends = {"CR": 0, "LF": 0}
    for piece, has_lf in _pieces(chunks):
        text, ending = (_plain(piece), "LF") if has_lf else (_plain(piece.replace("\r", "\n")), "CR")
        line_ends[ending] += text.count("\n")
        yield _Block(text, line_ends[ending] + 1)


def _plain(block: str) -> str:
    block = block.replace("\0", "")
    if "\\" in block and _ESCAPED_TEXT.search(block):
        block = "\n".join(_unescaped(line) if _ESCAPED_TEXT.search(line) else line for line in block.split("\n"))
    if "\x1b" in block:
        return _COLOUR.sub("", block)
    return _BARE_COLOUR.sub("", block) if "[0m" in block or "[39m" in block else block


def _unescaped(line: str) -> str:
    for escape, character in _ESCAPES.items():
        line = line.replace(escape, character)
    return line
