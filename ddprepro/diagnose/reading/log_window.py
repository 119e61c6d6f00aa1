"""A part of a log, prepared for searching: its normalized text, its tracebacks, and its original lines.

The same text exists in three forms, and each form has its own type of index:

- The raw text is as the log has it. `raw_index` returns an index into it.
- `LogWindow.text` has no line prefixes, and has each rank's lines together. An index into it is a "text index".
- `LogWindow.normalized` is `text` without spaces and most punctuation. An index into it is a "position".
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

from ddprepro.catalog.signature_phrase_matching import (
    KEPT_CHARACTERS,
    Phrase,
    compile_message,
    find_any,
    letters_only,
    normalize,
)
from ddprepro.diagnose.model import Occurrence, Quote
from ddprepro.diagnose.reading.ignore_source_lines import is_quoted_source
from ddprepro.diagnose.reading.prefilter import RawWindow
from ddprepro.diagnose.reading.rank_prefixes import LogLine, read_lines
from ddprepro.diagnose.reading.traceback_frames import faulthandler_frames, package_frame, user_frames
from ddprepro.text import one_line

_WORD_CONTINUES = re.compile(r"\.?_*[A-Za-z0-9]")
# This matches the start of output from another writer, which is not a part of the error before it.
_NEXT_LOG_RECORD = re.compile(
    r"Traceback \(|Exception ignored|ERROR:|WARNING:|\[(?:ERROR|WARNING|INFO)\]|\[\d{4}-\d\d-\d\d|NCCL (?:WARN|INFO)"
    r"|failed \(exitcode|Sending process \d|srun: |slurmstepd: |={20}|Child process with PID|mpirun noticed"
    r"|(?:Aborted|Segmentation fault|Bus error) \(core|Caught signal|Fatal Python error|\d Killed "
    r"|\n ?(?:free\(\)|double free|munmap_chunk|corrupted |malloc\(\)|\[Rank \d+\] Watchdog)"
    r"|\d%\||(?<=\])[WE]\d{4} \d\d:|\n ?(?:\{'loss'|(?:[Ss]tep|[Ee]poch|[Ii]ter)\W{1,3}\d)"
    r"|\n ?(?:Killed|Aborted|Segmentation fault|Bus error)$",
    re.MULTILINE,
)
# The next five patterns are for normalized text.
_TRACEBACK_HEADER = re.compile(r"Traceback\(mostrecentcalllast\)|Tracebackofforwardcall")
_CHAINED = re.compile(r"(?:anotherexceptionoccurred|thefollowingexception|Original)$")
_SPAWN_REPORT = re.compile(r"Process(\d{1,6})terminatedwiththefollowingerror$")
_ANOMALY_REPORT = re.compile(r"Errordetectedin[A-Za-z0-9]{1,80}\.$")
_FRAME = re.compile(r"\.py(?:,line\d|(?:\d{1,9},?)?in)|CellIn\[|ipythoninput")
_CONTEXT_CHARS = 120
_MAX_QUOTE_CHARS = 240
_MAX_TRACEBACK_CHARS = 20_000
_MAX_ERROR_TEXT_CHARS = 1500
_MAX_MESSAGE_TEXT_CHARS = 700  # for a message that is not in an exception
_MAX_FRAMES_TEXT_CHARS = 6000
_MAX_COPIES_PER_RANK = 64  # of one message in one window


@dataclass(frozen=True)
class TracebackText:
    """The normalized text from one traceback header to the next. Chained exceptions count as one traceback."""

    start: int
    text: str
    spawned_rank: int | None  # the rank that mp.spawn names above the traceback
    _cache: dict[tuple[str, ...], int | None] = field(default_factory=dict)

    def find(self, phrases: list[str]) -> int | None:
        """Return the position of any of the phrases. The result is cached, as each copy of a message asks again."""
        key = tuple(phrases)
        if key not in self._cache:
            self._cache[key] = find_any(phrases, self.text, self.start)
        return self._cache[key]


class LogWindow:
    """A part of a log in which messages, frames and tracebacks can be found, and mapped back to the log's lines."""

    def __init__(self, raw: RawWindow) -> None:
        self.raw = raw
        self.lines, self.is_reversed = read_lines(raw.text, raw.first_line)
        self._line_starts = [0, *accumulate(len(line.text) + 1 for line in self.lines)]
        self.text = "\n".join(line.text for line in self.lines)
        self.normalized = normalize(self.text)

    @cached_property
    def _run_starts(self) -> tuple[list[int], list[int]]:
        """Return the position and the text index of each run of characters that normalizing keeps."""
        spans = [run.span() for run in KEPT_CHARACTERS.finditer(self.text)]
        return [0, *accumulate(end - start for start, end in spans)], [start for start, _ in spans] + [len(self.text)]

    def text_index(self, position: int) -> int:
        positions, text_indexes = self._run_starts
        run = bisect_right(positions, position) - 1
        return text_indexes[run] + position - positions[run]

    def position(self, text_index: int) -> int:
        """Return the position of the first character at or after a text index that normalizing keeps."""
        positions, text_indexes = self._run_starts
        run = bisect_left(text_indexes, text_index)
        return min(positions[run], positions[run - 1] + text_index - text_indexes[run - 1]) if run else 0

    @cached_property
    def tracebacks(self) -> list[TracebackText]:
        """Split the whole window into tracebacks.

        Autograd's anomaly detection prints the traceback of the forward call, and then that of the error. These two
        count as one. So do a CheckpointException and the tracebacks in its message, which are marked with "(RANK N)".
        A change of rank always starts a new traceback, even if its header is outside the window.
        """
        starts: dict[int, int | None] = {0: None}
        after_anomaly = False
        for header in _TRACEBACK_HEADER.finditer(self.normalized):
            before = max(0, header.start() - _CONTEXT_CHARS), header.start()
            anomaly = _ANOMALY_REPORT.search(self.normalized, *before)
            is_inner = _CHAINED.search(self.normalized, *before) or self.normalized.startswith("(RANK", header.end())
            if not after_anomaly and not is_inner:
                spawned = _SPAWN_REPORT.search(self.normalized, *before)
                starts[(anomaly or header).start()] = int(spawned[1]) if spawned else None
            after_anomaly = bool(anomaly)
        bounds = [*sorted({*starts, *self._rank_changes()}), len(self.normalized)]
        return [TracebackText(start, self.normalized[start:end], starts.get(start)) for start, end in pairwise(bounds)]

    def _rank_changes(self) -> Iterator[int]:
        """Yield each position where the lines of one rank end and those of another rank begin."""
        previous_rank = None
        for line, start in zip(self.lines, self._line_starts, strict=False):
            if line.rank is not None:
                if previous_rank not in (None, line.rank):
                    yield self.position(start)
                previous_rank = line.rank

    def has_traceback_header(self, position: int) -> bool:
        return bool(_TRACEBACK_HEADER.search(self.normalized, self.traceback_at(position).start, position))

    def fingerprint(self, span: range) -> str:
        """Return the first letters of a span. They are the same in every rank's copy of an error."""
        return letters_only(self.normalized[span.start : span.stop])[:_CONTEXT_CHARS].decode()

    def traceback_at(self, position: int) -> TracebackText:
        return self.tracebacks[bisect_right(self.tracebacks, position, key=lambda traceback: traceback.start) - 1]

    def last_frame(self, position: int) -> range:
        """Return the span of the last frame before a position, with its source lines. It is empty if there is none."""
        earliest = max(self.traceback_at(position).start, position - _MAX_TRACEBACK_CHARS)
        index = bisect_right(self._frames, position, key=lambda frame: frame.end()) - 1
        start = self._frames[index].start() if index >= 0 else position
        return range(start if start >= earliest else position, position)

    def find(self, phrases: list[str]) -> int | None:
        """Return the position of any of the phrases in the whole window."""
        return self._whole_text.find(phrases)

    @cached_property
    def _whole_text(self) -> TracebackText:
        return TracebackText(0, self.normalized, None)

    def find_in_last_frame(self, position: int, phrases: list[str]) -> int | None:
        frame = self.last_frame(position)
        return find_any(phrases, self.normalized[frame.start : frame.stop], frame.start)

    @cached_property
    def _frames(self) -> list[re.Match[str]]:
        return list(_FRAME.finditer(self.normalized))

    def find_messages(self, messages: list[str]) -> Iterator[tuple[int, bool]]:
        """Yield each position where one of the messages was printed, and whether it is complete enough to be sure.

        A message can be incomplete only at the end of the log. A message in a line of source code does not count.
        """
        for phrase in map(compile_message, messages):
            copies: Counter[int | None] = Counter()
            for start, end in phrase.spans(self.normalized):
                if self._was_printed(phrase, start, end):
                    yield start, True
                    copies[rank := self.line_at(start).rank] += 1
                    if copies[rank] == _MAX_COPIES_PER_RANK:
                        break
            truncated = phrase.find_truncated(self.normalized) if self.raw.is_last else None
            if truncated and not is_quoted_source(self.text, self.text_index(truncated[0])):
                yield truncated

    def _was_printed(self, phrase: Phrase, start: int, end: int) -> bool:
        """Return True if this occurrence is in the window's core, is not source code, and is not part of another word.

        For example, the message "srun: ..." without its first letter must not match "torchrun: ...". Nor may a
        placeholder reach into the output of another writer.
        """
        if phrase.must_end_word and _WORD_CONTINUES.match(self.text, self.text_index(end - 1) + 1):
            return False
        index = self.text_index(start)
        previous = self.text[index - 1 : index]
        if phrase.first_letter and previous.isalpha() and previous.lower() != phrase.first_letter.lower():
            return False
        line_end = self.text.find("\n", index, last := self.text_index(end - 1)) if phrase.has_placeholder else -1
        if line_end >= 0 and self.next_writer_start(line_end, last) < last:
            return False
        return self.is_in_core(start) and not is_quoted_source(self.text, index)

    def _line_and_column(self, position: int) -> tuple[LogLine, int]:
        return self._line_and_column_at_index(self.text_index(position))

    def _line_and_column_at_index(self, index: int) -> tuple[LogLine, int]:
        number = min(bisect_right(self._line_starts, index), len(self.lines)) - 1
        return self.lines[number], index - self._line_starts[number]

    def line_start(self, position: int) -> int:
        """Return the text index of the start of the line that contains a position."""
        return self.text_index(position) - self._line_and_column(position)[1]

    def line_at(self, position: int) -> LogLine:
        return self._line_and_column(position)[0]

    def line_before(self, position: int) -> Quote | None:
        """Return the line that was written before a message, or before its traceback if it has one."""
        start = (
            self.traceback_at(position).start
            if self.line_at(position).level == "" and self.has_traceback_header(position)
            else position
        )
        index = bisect_left(self._in_written_order, (self.line_at(start).offset, 0)) - 1
        return self.quote_at_index(self._in_written_order[index][1]) if index >= 0 else None

    @cached_property
    def _in_written_order(self) -> list[tuple[int, int]]:
        """Return the raw index and the text index of each line that torch's logger did not write."""
        lines = zip(self.lines, self._line_starts, strict=False)
        return sorted((line.offset, start) for line, start in lines if line.text.strip() and not line.level)

    def error_level_lines(self) -> Iterator[int]:
        """Yield the text index of each line that torch's logger wrote at the level ERROR or FATAL."""
        return (start for line, start in zip(self.lines, self._line_starts, strict=False) if line.level in ("E", "F"))

    def next_writer_start(self, text_index: int, limit: int) -> int:
        """Return the text index where another rank's or logger's lines begin, or `limit` if that comes first."""
        if record := _NEXT_LOG_RECORD.search(self.text, text_index, limit):
            limit = record.start()
        first = bisect_right(self._line_starts, text_index) - 1
        first_line = self.lines[first]
        for number in range(first + 1, bisect_left(self._line_starts, limit)):
            line = self.lines[number]
            if line.rank not in (None, first_line.rank) or line.level not in ("", first_line.level):
                return self._line_starts[number] - 1
        return limit

    def raw_index(self, position: int) -> int:
        """Return the index of a position in the raw text, where the ranks' lines are still interleaved."""
        line, column = self._line_and_column(position)
        return line.offset + column

    def is_in_core(self, position: int) -> bool:
        """Return True if a message at this position belongs to this window, and not to one of its neighbours."""
        return self.raw_index(position) in self.raw.core

    def quote(self, position: int) -> Quote:
        return self.quote_at_index(self.text_index(position))

    def quote_at_index(self, text_index: int) -> Quote:
        line, column = self._line_and_column_at_index(text_index)
        start = 0 if column < _MAX_QUOTE_CHARS - _CONTEXT_CHARS // 2 else column - _CONTEXT_CHARS // 2
        text = one_line(("..." if start else "") + line.text[start : start + 2 * _MAX_QUOTE_CHARS], _MAX_QUOTE_CHARS)
        raw = self.raw
        return Quote(raw.source_index, line.number, raw.offset + line.offset + start, raw.source.name, text)

    def occurrence(self, position: int, support: int | None = None, error: range | None = None) -> Occurrence:
        """Describe the message at a position. `error` is the span of the exception that contains it."""
        traceback = self.traceback_at(position)
        error_start = error.start if error else position
        error_index = self.text_index(error_start)
        frames_start = max(self.text_index(traceback.start), error_index - _MAX_FRAMES_TEXT_CHARS)
        frames_text = self.text[frames_start:error_index] if self.last_frame(error_start) else ""
        text_start = error_index if error else max(self.line_start(position), error_index - _CONTEXT_CHARS)
        if error:
            text_end = min(self.text_index(error.stop), error_index + _MAX_ERROR_TEXT_CHARS)
        else:
            limit = min(len(self.text), error_index + _MAX_MESSAGE_TEXT_CHARS)
            text_end = self.next_writer_start(
                limit if (end := self.text.find("\n", error_index, limit)) < 0 else end, limit
            )
        ranks = (self.line_at(position).rank, traceback.spawned_rank, self.raw.source.rank)
        return Occurrence(
            quote=self.quote(position),
            rank=next((rank for rank in ranks if rank is not None), None),
            location=self._user_location(position, traceback),
            support=None if support is None else self.quote(support),
            package_frame=package_frame(frames_text[-_MAX_ERROR_TEXT_CHARS:]),
            error_text=self.text[text_start:text_end],
            frames_text=frames_text,
            error_id=(self.raw.source_index, self.raw.offset + self.raw_index(error_start)),
        )

    def _user_location(self, position: int, traceback: TracebackText) -> str | None:
        """Return the last frame in the user's code for the message at a position.

        An exception inside a library may have no such frame. If the library raised a second exception from it, the
        frames of that one are used.
        """
        index = self.text_index(position)
        frames = faulthandler_frames(self.text[self.line_start(position) : index + _MAX_TRACEBACK_CHARS])
        if frames is None:
            before = self.text[max(self.text_index(traceback.start), index - _MAX_TRACEBACK_CHARS) : index]
            frames = user_frames(before) if "File" in before or self.last_frame(position) else []
            after = traceback.text[position - traceback.start :][:_MAX_TRACEBACK_CHARS]
            if not frames and _TRACEBACK_HEADER.search(after):
                frames = user_frames(self.text[index : self.text_index(position + len(after))])
        return frames[-1] if frames else None
