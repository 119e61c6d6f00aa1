"""A window, read closely: its folded text, its tracebacks, and the way back to the log's own lines."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from ddprepro.catalog.phrases import KEPT_RUN, Phrase, find_any, fold, letters
from ddprepro.diagnose.model import Quote, Sighting
from ddprepro.diagnose.reading.prefilter import Window
from ddprepro.diagnose.reading.quoted_source import is_echo
from ddprepro.diagnose.reading.rank_prefixes import Line, read_lines
from ddprepro.diagnose.reading.traceback_frames import crash_frames, raising_package, user_frames
from ddprepro.text import one_line

_WORD_GOES_ON = re.compile(r"\.?_*[A-Za-z0-9]")
# These patterns are for folded text.
_HEADER = re.compile(r"Traceback\(mostrecentcalllast\)|Tracebackofforwardcall")
_CHAINED = re.compile(r"(?:anotherexceptionoccurred|thefollowingexception|Original)$")
_SPAWNED = re.compile(r"Process(\d{1,6})terminatedwiththefollowingerror$")
_ANOMALY = re.compile(r"Errordetectedin[A-Za-z0-9]{1,80}\.$")
_FRAME = re.compile(r"\.py(?:,line\d|(?:\d{1,9},?)?in)|CellIn\[|ipythoninput")
_LONGEST_LEAD = 120
_LONGEST_QUOTE = 240
_LONGEST_TRACEBACK = 20_000
_LONGEST_SAID = 1500
_MAX_COPIES = 64  # from one rank, in one window


@dataclass(frozen=True)
class Traceback:
    """The folded text from one header to the next. Chained exceptions are one traceback."""

    start: int
    text: str
    spawned_rank: int | None
    _searched: dict[tuple[str, ...], int | None] = field(default_factory=dict)

    def find(self, phrases: list[str]) -> int | None:
        """The position of any of the phrases; remembered, since each copy of a message asks again."""
        key = tuple(phrases)
        if key not in self._searched:
            self._searched[key] = find_any(phrases, self.text, self.start)
        return self._searched[key]


class Passage:
    """Positions are indexes into `folded`, unless named otherwise."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self._lines = read_lines(window.text, window.first_line)
        self._line_starts = [0, *accumulate(len(line.text) + 1 for line in self._lines)]
        self.text = "\n".join(line.text for line in self._lines)
        self.folded = fold(self.text)

    @cached_property
    def _runs(self) -> tuple[list[int], list[int]]:
        """Where each run of kept characters starts: in the folded text, and in the text."""
        spans = [run.span() for run in KEPT_RUN.finditer(self.text)]
        return [0, *accumulate(end - start for start, end in spans)], [start for start, _ in spans] + [len(self.text)]

    def text_index(self, position: int) -> int:
        folded_starts, text_starts = self._runs
        run = bisect_right(folded_starts, position) - 1
        return text_starts[run] + position - folded_starts[run]

    def position(self, text_index: int) -> int:
        """The position of the first kept character at or after an index of the text."""
        folded_starts, text_starts = self._runs
        run = bisect_left(text_starts, text_index)
        return min(folded_starts[run], folded_starts[run - 1] + text_index - text_starts[run - 1]) if run else 0

    @cached_property
    def tracebacks(self) -> list[Traceback]:
        starts: dict[int, int | None] = {0: None}
        after_anomaly = False
        for header in _HEADER.finditer(self.folded):
            lead = max(0, header.start() - _LONGEST_LEAD), header.start()
            anomaly = _ANOMALY.search(self.folded, *lead)
            if not after_anomaly and not _CHAINED.search(self.folded, *lead):
                spawned = _SPAWNED.search(self.folded, *lead)
                starts[(anomaly or header).start()] = int(spawned[1]) if spawned else None
            # Anomaly detection prints the forward call first, and then the traceback that it belongs to.
            after_anomaly = bool(anomaly)
        starts = dict(sorted((dict.fromkeys(self._rank_starts()) | starts).items()))
        ends = [*list(starts)[1:], len(self.folded)]
        return [
            Traceback(start, self.folded[start:end], starts[start]) for start, end in zip(starts, ends, strict=True)
        ]

    def _rank_starts(self) -> Iterator[int]:
        """One rank's frames are never another's, even where its header is not in the window."""
        writer = None
        for line, start in zip(self._lines, self._line_starts, strict=False):
            if line.rank is not None:
                if writer not in (None, line.rank):
                    yield self.position(start)
                writer = line.rank

    def has_header(self, position: int) -> bool:
        return bool(_HEADER.search(self.folded, self.traceback_at(position).start, position))

    def gist(self, stretch: range) -> str:
        """The letters of its start, which every rank's copy shares."""
        return letters(self.folded[stretch.start : stretch.stop])[:_LONGEST_LEAD].decode()

    def traceback_at(self, position: int) -> Traceback:
        return self.tracebacks[bisect_right(self.tracebacks, position, key=lambda traceback: traceback.start) - 1]

    def last_frame(self, position: int) -> range:
        """The last frame before a position, with its source lines; empty if its traceback shows none."""
        earliest = max(self.traceback_at(position).start, position - _LONGEST_TRACEBACK)
        number = bisect_right(self._frames, position, key=lambda frame: frame.end()) - 1
        start = self._frames[number].start() if number >= 0 else position
        return range(start if start >= earliest else position, position)

    @cached_property
    def _frames(self) -> list[re.Match[str]]:
        return list(_FRAME.finditer(self.folded))

    def messages(self, phrase: Phrase) -> Iterator[int]:
        """Where a program printed the phrase, which leaves out lines of source code that hold it."""
        copies: Counter[int | None] = Counter()
        for start, end in phrase.spans(self.folded):
            if phrase.ends_a_word and _WORD_GOES_ON.match(self.text, self.text_index(end - 1) + 1):
                continue
            if (
                self.owns(start)
                and not self._ends_another_word(phrase, start)
                and not is_echo(self.text, self.text_index(start))
            ):
                yield start
                copies[rank := self.rank_at(start)] += 1
                if copies[rank] == _MAX_COPIES:
                    return

    def _ends_another_word(self, phrase: Phrase, start: int) -> bool:
        """As the rest of "srun" does in "torchrun"."""
        index = self.text_index(start)
        before = self.text[index - 1 : index]
        return bool(phrase.lead) and before.isalpha() and before.lower() != phrase.lead.lower()

    def cut_message(self, phrase: Phrase) -> tuple[int, bool] | None:
        """Where the log ends inside the phrase, and whether too little is missing to leave a doubt."""
        cut = phrase.cut_span(self.folded) if self.window.is_last else None
        return cut if cut and not is_echo(self.text, self.text_index(cut[0])) else None

    def _line_at(self, position: int) -> tuple[Line, int]:
        index = self.text_index(position)
        number = min(bisect_right(self._line_starts, index), len(self._lines)) - 1
        return self._lines[number], index - self._line_starts[number]

    def line_start(self, position: int) -> int:
        """As an index of the text."""
        return self.text_index(position) - self._line_at(position)[1]

    def line(self, position: int) -> Line:
        return self._line_at(position)[0]

    def logged_errors(self) -> Iterator[int]:
        """Where each line starts in the text that torch's logger marks as an error."""
        return (start for line, start in zip(self._lines, self._line_starts, strict=False) if line.level in ("E", "F"))

    def other_writer(self, text_index: int, limit: int) -> int:
        """Where another rank's or a logger's lines begin in the text, or else the limit."""
        first = bisect_right(self._line_starts, text_index) - 1
        own = self._lines[first]
        for number in range(first + 1, bisect_left(self._line_starts, limit)):
            line = self._lines[number]
            if line.rank not in (None, own.rank) or line.level not in ("", own.level):
                return self._line_starts[number] - 1
        return limit

    def rank_at(self, position: int) -> int | None:
        return self._line_at(position)[0].rank

    def place_in_log(self, position: int) -> int:
        """Its index in the window's own text, where the ranks' lines are still interleaved."""
        line, column = self._line_at(position)
        return line.offset + column

    def owns(self, position: int) -> bool:
        return self.place_in_log(position) in self.window.own

    def quote(self, position: int) -> Quote:
        line, column = self._line_at(position)
        start = 0 if column < _LONGEST_LEAD else column - _LONGEST_LEAD // 2
        text = one_line(("..." if start else "") + line.text[start : start + 2 * _LONGEST_QUOTE], _LONGEST_QUOTE)
        window = self.window
        return Quote(window.source_index, line.number, window.offset + line.offset + start, window.source.name, text)

    def sighting(self, position: int, support: int | None = None, error: int | None = None) -> Sighting:
        """`error` is where the error starts that the position lies in."""
        traceback, error = self.traceback_at(position), position if error is None else error
        said = self.text_index(error)
        ranks = (self.rank_at(position), traceback.spawned_rank, self.window.source.rank)
        return Sighting(
            self.quote(position),
            next((rank for rank in ranks if rank is not None), None),
            self._location(position, traceback),
            None if support is None else self.quote(support),
            raising_package(self.text[max(self.text_index(traceback.start), said - _LONGEST_SAID) : said]),
            self.text[said : said + _LONGEST_SAID],
            (self.window.source_index, self.window.offset + self.place_in_log(error)),
        )

    def _location(self, position: int, traceback: Traceback) -> str | None:
        index = self.text_index(position)
        if (crashed := crash_frames(self.text[self.line_start(position) : index + _LONGEST_TRACEBACK])) is not None:
            return crashed[-1] if crashed else None
        start = max(self.text_index(traceback.start), index - _LONGEST_TRACEBACK)
        before = self.text[start:index]
        frames = user_frames(before) if "File" in before or self.last_frame(position) else []
        if not frames:  # a library's own exception, from which it raised another that passed through the user's code
            rest = traceback.text[position - traceback.start :][:_LONGEST_TRACEBACK]
            if _HEADER.search(rest):
                frames = user_frames(self.text[index : self.text_index(position + len(rest))])
        return frames[-1] if frames else None
