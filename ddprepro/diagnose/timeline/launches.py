"""Splitting the events of a log into launches, and deciding how each launch ended."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from sys import maxsize

from ddprepro.catalog.signature import JobLauncher
from ddprepro.diagnose.events import ErrorEvent, FileEvents, NcclWarning, Severity, WatchdogLine
from ddprepro.diagnose.model import Ending, Occurrence, Quote
from ddprepro.diagnose.reading.launch_markers import LaunchMarkers
from ddprepro.diagnose.timeline.survived_errors import Progress, is_new_failure

_Start = tuple[int, int]  # the offset and the number of a launch's first line


@dataclass
class Launch:
    """One run of a job, from the start of its launcher to its end. The same launch may have written several files."""

    first_line: int = 1
    source: str = ""
    launcher: JobLauncher | None = None
    errors: list[ErrorEvent] = field(default_factory=list)  # those that may have ended it, in the order of the log
    survived: list[ErrorEvent] = field(default_factory=list)
    has_trained: bool = False
    finish: Quote | None = None
    nccl_warnings: list[NcclWarning] = field(default_factory=list)
    watchdog_lines: list[WatchdogLine] = field(default_factory=list)
    truncation: Occurrence | None = None
    guesses: list[ErrorEvent] = field(default_factory=list)

    @property
    def ending(self) -> Ending:
        if self.truncation or any(error.severity <= Severity.PRINTED for error in self.errors):
            return "failed"
        return "finished" if self.finish else "unknown"

    def add_file(self, other: "Launch") -> None:
        """Add what another file shows about the same launch."""
        self.launcher = self.launcher or other.launcher
        self.errors += other.errors
        self.survived += other.survived
        self.has_trained |= other.has_trained
        self.finish = self.finish or other.finish
        self.nccl_warnings += other.nccl_warnings
        self.watchdog_lines += other.watchdog_lines
        self.truncation = self.truncation or other.truncation
        self.guesses += other.guesses


class _FileTimeline:
    """The events of one file in order."""

    def __init__(self, events: FileEvents, markers: LaunchMarkers) -> None:
        self._events = events
        self._markers = markers
        self._errors = sorted(events.errors, key=attrgetter("offset"))
        self._error_offsets = [error.offset for error in self._errors]
        self._steps = sorted(events.steps)

    def _errors_in(self, start: int, end: int) -> list[ErrorEvent]:
        return self._errors[bisect_left(self._error_offsets, start) : bisect_left(self._error_offsets, end)]

    def _steps_in(self, start: int, end: int) -> list[int]:
        return self._steps[bisect_left(self._steps, start) : bisect_left(self._steps, end)]

    def _progress(self, start: int, end: int, last_line: int) -> tuple[Progress, Quote | None]:
        """Return the progress of a launch, and the line that says that it finished, unless it went on training."""
        steps = self._steps_in(start, end)
        after = max(start, steps[-2] if len(steps) > 1 else 0)
        finish = min((quote for quote in self._events.finish_lines if after <= quote.offset < end), default=None)
        return Progress(steps, self._errors_in(start, end), finish, last_line), finish

    def _marked_starts(self) -> Iterator[_Start]:
        """Yield each marker that begins a new launch.

        Each node prints a launcher's banner, so a second copy counts only after some output of the job.
        """
        seen: set[str] = set()
        previous_offset, has_output = 0, False
        for marker in self._markers.markers:
            errors = self._errors_in(previous_offset, marker.offset)
            worst = min((error.severity for error in errors), default=Severity.ERROR_LINE)
            has_output |= marker.follows_output or worst <= Severity.FATAL
            has_ended = worst <= (Severity.FATAL if marker.is_from_launcher else Severity.REPORTED)
            if has_ended or (has_output and marker.text in seen):
                yield marker.offset, marker.line
                seen, has_output = set(), False
            if marker.text not in seen:
                has_output = False
            seen.add(marker.text)
            previous_offset = marker.offset

    def _unmarked_starts(self, start: int, end: int) -> Iterator[_Start]:
        """Yield the starts of the launches that follow a failed one, and that have no marker.

        Such a launch prints the file's first line again. Or it is known by its steps, if it has an ending of its own.
        """
        repeats = sorted(self._events.first_line_repeats)
        progress, _ = self._progress(start, end, 0)
        fatal = [error for error in self._errors_in(start, end) if error.severity <= Severity.FATAL]
        for error, before_next in zip(fatal, [*(error.offset for error in fatal[1:]), end], strict=False):
            index = bisect_right(repeats, (error.offset, maxsize))
            if index < len(repeats) and repeats[index][0] < before_next and self._is_separate(error, start, end):
                start = repeats[index][0]
                if end == maxsize or before_next < end or self._steps_in(start, end):  # or the next marker is its own
                    yield repeats[index]
            elif len(self._steps_in(error.offset, before_next)) > 1 and progress.reached_another_ending(error):
                reports = [other for other in self._errors_in(start, before_next) if other.exit]
                if reports and not any(report.is_outside_stop for report in reports):
                    start = self._steps_in(error.offset, before_next)[0]
                    yield start, error.where.quote.line + 1

    def _is_separate(self, last_error: ErrorEvent, start: int, end: int) -> bool:
        """Return False if the lines after an error may be from a slower rank of the same launch."""
        if any(error.exit for error in self._errors_in(start, last_error.offset + 1)):
            return True
        later = [error for error in self._errors_in(last_error.offset + 1, end) if error.severity <= Severity.FATAL]
        return not later or (is_new_failure(later[0]) and not any(error.exit for error in later))

    def launches(self, source: str) -> list[Launch]:
        marked = [(0, 1), *self._marked_starts(), (maxsize, self._events.last_line)]
        unmarked = [found for (start, _), (end, _) in pairwise(marked) for found in self._unmarked_starts(start, end)]
        starts = sorted({*marked, *unmarked})
        launches = [self._launch(source, start, end) for start, end in pairwise(starts)]
        launches[-1].truncation, launches[-1].guesses = self._events.truncation, self._events.guesses
        return launches

    def _launch(self, source: str, start: _Start, end: _Start) -> Launch:
        progress, finish = self._progress(start[0], end[0], end[1])
        errors, survived = progress.split_errors()
        steps = self._steps_in(start[0], end[0])
        span = range(start[0], end[0])
        timeouts = [error.offset for error in errors if error.kind == "timeout"]
        return Launch(
            first_line=start[1],
            source=source,
            launcher=self._markers.launcher_after(start[0]),
            errors=errors,
            survived=survived,
            has_trained=len(steps) > 1,
            finish=finish,
            nccl_warnings=[warning for warning in self._events.nccl_warnings if warning.quote.offset in span],
            watchdog_lines=[
                line for line in self._events.watchdog_lines if timeouts and line.where.quote.offset in span
            ],
        )


def find_launches(files: dict[int, FileEvents], markers: dict[int, LaunchMarkers]) -> list[Launch]:
    """Return the launches in the order in which they ran.

    The last launches of all the files are taken to be the same one, and so are the launches before them. In a torchrun
    log folder, each attempt is a launch.
    """
    by_place: dict[tuple[int, int], Launch] = {}
    timelines = [
        (events, _FileTimeline(events, markers[index]).launches(events.source)) for index, events in files.items()
    ]
    for events, launches in sorted(timelines, key=lambda pair: -len(pair[1])):
        for number, launch in enumerate(launches, -len(launches)):
            first = by_place.setdefault((events.attempt, number), launch)
            if first is not launch:
                first.add_file(launch)
    return [by_place[place] for place in sorted(by_place)] or [Launch()]
