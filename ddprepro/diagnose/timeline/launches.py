"""Splitting the events of a log into launches, and deciding how each launch ended."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from sys import maxsize

from ddprepro.catalog.signature import JobLauncher
from ddprepro.diagnose.events import ErrorEvent, FileEvents, NcclWarning, Severity, WatchdogLine
from ddprepro.diagnose.model import Ending, Occurrence, Quote
from ddprepro.diagnose.reading.launch_markers import LaunchMarkers
from ddprepro.diagnose.timeline.survived_errors import Progress

_Start = tuple[int, int]  # the offset and the number of a launch's first line
_MAX_PLACES_OF_ONE_LAUNCH = 2
_SUMMARY_TAIL_LINES = 3  # the lines after the exit code in torchrun's summary


@dataclass
class Launch:
    """One run of a job, from the start of its launcher to its end. The same launch may have written several files."""

    first_line: int = 1
    source: str = ""
    launcher: JobLauncher | None = None
    errors: list[ErrorEvent] = field(default_factory=list)  # those that may have ended it, in the order of the log
    survived: list[ErrorEvent] = field(default_factory=list)
    has_trained: bool = False
    is_excerpt: bool = False  # True if the log begins with one of these errors, as a pasted message does
    finish: Quote | None = None
    nccl_warnings: list[NcclWarning] = field(default_factory=list)
    watchdog_lines: list[WatchdogLine] = field(default_factory=list)
    truncation: Occurrence | None = None
    guesses: list[ErrorEvent] = field(default_factory=list)

    @property
    def ending(self) -> Ending:
        """Return "failed" if an error is left, unless it is a warning, or a secondary error that was caught."""
        errors = [error for error in self.errors if error.kind != "after_effect" or error.severity != Severity.CAUGHT]
        if self.truncation or any(error.severity <= Severity.PRINTED for error in errors):
            return "failed"
        return "finished" if self.finish else "unknown"

    def add_file(self, other: "Launch") -> None:
        """Add what another file shows about the same launch. If it finished, it survived the errors that it caught."""
        self.launcher = self.launcher or other.launcher
        self.errors += other.errors
        self.survived += other.survived
        self.has_trained |= other.has_trained
        self.finish = self.finish or other.finish
        self.nccl_warnings += other.nccl_warnings
        self.watchdog_lines += other.watchdog_lines
        self.truncation = self.truncation or other.truncation
        self.guesses += other.guesses
        if self.finish and self.has_trained and all(error.severity > Severity.FATAL for error in self.errors):
            self.survived += [error for error in self.errors if error.severity != Severity.PRINTED]
            self.errors = [error for error in self.errors if error.severity == Severity.PRINTED]


class _FileTimeline:
    """The events of one file in order."""

    def __init__(self, events: FileEvents, markers: LaunchMarkers) -> None:
        self._events = events
        self._markers = markers
        self._errors = sorted(events.errors, key=attrgetter("offset"))
        self._error_offsets = [error.offset for error in self._errors]
        self._steps = sorted(events.steps)
        repeats = sorted(events.first_line_repeats)
        early = (error for error in self._errors if error.where.quote.line <= markers.first_line_number)
        begins_with_error = any(error.severity <= Severity.PRINTED for error in early)
        self._repeats = (
            [] if begins_with_error else [place for place in repeats if place[1] > markers.first_line_number]
        )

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

    def _fatal_errors(self, start: int, end: int) -> list[ErrorEvent]:
        return [error for error in self._errors_in(start, end) if error.severity <= Severity.FATAL]

    def _unmarked_starts(self, start: int, end: int) -> Iterator[_Start]:
        """Yield the starts of the launches that follow a failed one, and that have no marker.

        Such a launch prints the file's first line again. Or it trains, after a launcher has reported the failure, and
        then has an ending of its own.
        """
        progress, _ = self._progress(start, end, 0)
        fatal = self._fatal_errors(start, end)
        reports: list[ErrorEvent] = []
        for index, error in enumerate(fatal):
            reports += [error] if error.exit else []
            gap = error.offset, fatal[index + 1].offset if index + 1 < len(fatal) else end
            repeats = self._repeats[
                bisect_right(self._repeats, (gap[0], maxsize)) : bisect_left(self._repeats, gap[1:])
            ]
            steps = self._steps_in(*gap)
            if repeats and self._is_another_launch(repeats[0][0], end, reports):
                yield repeats[0]
                reports = []
            elif reports and len(steps) > 1 and progress.reached_another_ending(error):
                if any(report.is_outside_stop for report in reports):
                    continue  # the ranks may go on until they are killed
                yield steps[0], error.where.quote.line + 1
                reports = []

    def _is_another_launch(self, start: int, end: int, reports: list[ErrorEvent]) -> bool:
        """Return True if the lines from `start` on are a launch of their own.

        They may instead come from a slower rank of the failed launch, from a scheduler's summary of it, or from the
        launch that has its marker at `end`.
        """
        later = self._fatal_errors(start, end)
        has_trained = len(self._steps_in(start, end)) > 1
        if not later:
            return has_trained or (end == maxsize and any(report.ends_launch for report in reports))
        if reports:
            return any(not error.exit or error.exit.failed_first or error.exit.signal for error in later)
        is_report_of_earlier_error = any(error.exit and not error.exit.signal for error in later)
        return not (is_report_of_earlier_error or later[0].kind in ("after_effect", "timeout"))

    def _restarts(self, start: int, end: int) -> Iterator[_Start]:
        """Yield torchrun's restarts. It reports a failed rank in each attempt, but raises its own error only once."""
        fatal = self._fatal_errors(start, end)
        reports = [error for error in fatal if error.exit and error.exit.label == "local rank {}"]
        summaries = {error.where.quote.line for error in fatal if "errors.ChildFailedError" in error.where.quote.text}
        for report, following in pairwise(reports if len(summaries) == 1 else []):
            between = self._fatal_errors(report.offset, following.offset)
            if following.where.quote.line < min(summaries) and any(error.where.location for error in between):
                yield report.offset + 1, report.where.quote.line + 1

    def _starts_after_summaries(self, start: int, end: int) -> Iterator[_Start]:
        """Yield a start between two summaries of torchrun from one host. A launch has one summary for each node."""
        fatal = self._fatal_errors(start, end)
        summaries = [(index, error.exit) for index, error in enumerate(fatal) if error.exit and error.exit.host]
        for (index, summary), (stop, following) in pairwise(summaries):
            if summary.host == following.host and summary.minute != following.minute:
                last_line = fatal[index].where.quote.line + _SUMMARY_TAIL_LINES
                last = [error for error in fatal[index:stop] if error.where.quote.line <= last_line][-1]
                yield last.offset + 1, last_line + 1

    def _starts_between_tracebacks(self, start: int, end: int) -> Iterator[_Start]:
        """Split a part of the log that has only tracebacks to go by, as a file with standard error alone may have.

        A process can fail only once, and the ranks of one launch rarely fail in many different places.
        """
        fatal = self._fatal_errors(start, end)
        reported = max((error.offset for error in fatal if error.kind == "exit"), default=-1)
        failures = [e for e in fatal if e.is_independent and e.where.location and e.offset > reported]
        places = Counter(rank for rank, _ in {(error.where.rank, error.where.location) for error in failures})
        if max(places.values(), default=0) > _MAX_PLACES_OF_ONE_LAUNCH:
            for error, following in pairwise(failures):
                if (
                    error.where.location != following.where.location
                    and error.where.error_id != following.where.error_id
                ):
                    yield error.offset + 1, error.where.quote.line + 1

    def launches(self, source: str) -> list[Launch]:
        starts = [(0, 1), *self._marked_starts(), (maxsize, self._events.last_line)]
        for find_more in (
            self._unmarked_starts,
            self._starts_after_summaries,
            self._restarts,
            self._starts_between_tracebacks,
        ):
            more = [found for (start, _), (end, _) in pairwise(starts) for found in find_more(start, end)]
            starts = sorted({*starts, *more})
        launches = [self._launch(source, start, end) for start, end in pairwise(starts)]
        if (cut := self._events.truncation) and len(self._steps_in(self._events.last_frame_offset, maxsize)) < 2:
            launches[-1].truncation, launches[-1].guesses = cut, self._events.guesses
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
            is_excerpt=bool(errors) and errors[0].where.quote.line <= self._markers.first_line_number,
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
