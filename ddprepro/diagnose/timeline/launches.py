"""Splitting the events of a log into launches, and deciding how each launch ended."""

from dataclasses import dataclass, field
from itertools import pairwise
from sys import maxsize

from ddprepro.catalog.signature import JobLauncher
from ddprepro.diagnose.events import ErrorEvent, FileEvents, NcclWarning, Severity, WatchdogLine
from ddprepro.diagnose.model import Ending, Occurrence, Quote
from ddprepro.diagnose.reading.launch_markers import LaunchMarkers
from ddprepro.diagnose.timeline.file_timeline import FileTimeline
from ddprepro.diagnose.timeline.launch_starts import Start, find_starts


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


def _launch(timeline: FileTimeline, start: Start, end: Start) -> Launch:
    events, span = timeline.events, range(start.offset, end.offset)
    progress = timeline.progress(start.offset, end.offset, end.line)
    errors, survived = progress.split_errors()
    has_timeout = any(error.kind == "timeout" for error in errors)
    is_doubtful = not progress.has_succeeded and any(error.severity == Severity.FATAL for error in survived)
    return Launch(
        first_line=start.line,
        source=events.source,
        launcher=timeline.markers.launcher_after(start.offset),
        errors=errors,
        survived=survived,
        has_trained=timeline.has_steps(start.offset, end.offset),
        is_excerpt=bool(errors) and errors[0].where.quote.line <= timeline.markers.first_line_number,
        finish=None if is_doubtful else progress.finish,
        nccl_warnings=[warning for warning in events.nccl_warnings if warning.quote.offset in span],
        watchdog_lines=[line for line in events.watchdog_lines if has_timeout and line.where.quote.offset in span],
    )


def _launches_in_file(events: FileEvents, markers: LaunchMarkers) -> list[Launch]:
    timeline = FileTimeline(events, markers)
    bounds = [*find_starts(timeline), Start(maxsize, events.last_line)]
    launches = [_launch(timeline, start, end) for start, end in pairwise(bounds)]
    if events.truncation and not timeline.has_steps(events.last_frame_offset, maxsize):
        launches[-1].truncation, launches[-1].guesses = events.truncation, events.guesses
    return launches


def find_launches(files: dict[int, FileEvents], markers: dict[int, LaunchMarkers]) -> list[Launch]:
    """Return the launches in the order in which they ran.

    The last launches of all the files are taken to be the same one, and so are the launches before them. In a torchrun
    log folder, each attempt is a launch.
    """
    by_place: dict[tuple[int, int], Launch] = {}
    timelines = [(events, _launches_in_file(events, markers[index])) for index, events in files.items()]
    for events, launches in sorted(timelines, key=lambda pair: -len(pair[1])):
        for number, launch in enumerate(launches, -len(launches)):
            first = by_place.setdefault((events.attempt, number), launch)
            if first is not launch:
                first.add_file(launch)
    return [by_place[place] for place in sorted(by_place)] or [Launch()]
