"""Finding where each launch in a file begins.

A launcher's banner is the best evidence. The parts between the banners are then split further, by weaker evidence.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, takewhile
from sys import maxsize
from typing import NamedTuple

from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.reading.launch_markers import LaunchMarker
from ddprepro.diagnose.timeline.file_timeline import FileTimeline

_MAX_PLACES_OF_ONE_LAUNCH = 2
_SUMMARY_TAIL_LINES = 3  # the lines after the exit code in torchrun's summary


class Start(NamedTuple):
    """The first line of a launch."""

    offset: int
    line: int


def _after(error: ErrorEvent) -> Start:
    return Start(error.offset + 1, error.where.quote.line + 1)


def _is_before_own_report(timeline: FileTimeline, marker: LaunchMarker) -> bool:
    """Return True if a marker stands between an exception and the launcher's report of it.

    The marker was then written late. An old Python buffers the launcher's output, or two files were joined.
    """
    earlier, after = timeline.fatal_errors(0, marker.offset), timeline.fatal_errors(marker.offset, maxsize)
    if not (earlier and earlier[-1].severity == Severity.FATAL and after and after[0].severity == Severity.REPORTED):
        return False
    reports = list(takewhile(lambda error: not error.is_new_failure, after))
    has_exit_status = any(error.exit and error.exit.failed_first and not error.exit.signal for error in reports)
    return has_exit_status and (
        marker is timeline.markers.markers[0] or not timeline.has_steps(marker.offset, after[0].offset)
    )


def _at_markers(timeline: FileTimeline) -> Iterator[Start]:
    """Yield each marker that begins a new launch.

    Each node prints a launcher's banner, so a second copy counts only after some output of the job.
    """
    seen: set[str] = set()
    previous_offset, has_output = 0, False
    for marker in timeline.markers.markers:
        worst = min((error.severity for error in timeline.errors(previous_offset, marker.offset)), default=None)
        has_output |= marker.follows_output or worst in (Severity.REPORTED, Severity.FATAL)
        has_ended = worst == Severity.REPORTED or (worst == Severity.FATAL and marker.is_from_launcher)
        if has_ended or (has_output and marker.text in seen):
            if not _is_before_own_report(timeline, marker):
                yield Start(marker.offset, marker.line)
            seen = set()
        has_output &= marker.text in seen
        seen.add(marker.text)
        previous_offset = marker.offset


def _is_another_launch(timeline: FileTimeline, start: int, end: int, reports: list[ErrorEvent]) -> bool:
    """Return True if the lines from `start` on, which follow a failure with these reports, are a launch of their own.

    They may instead come from a slower rank of the failed launch, from a scheduler's summary of it, or from the launch
    that has its marker at `end`.
    """
    later = timeline.fatal_errors(start, end)
    if not later:
        return timeline.has_steps(start, end) or (end == maxsize and any(report.ends_launch for report in reports))
    if reports:
        return any(not error.exit or error.exit.failed_first or error.exit.signal for error in later)
    has_exit_status = any(error.exit and not error.exit.signal for error in later)
    return not (has_exit_status or later[0].kind in ("after_effect", "timeout"))


def _after_failures(timeline: FileTimeline, start: int, end: int) -> Iterator[Start]:
    """Yield the start of each launch that follows a failed one, and that prints the file's first line again.

    Without that line, a launch is known by its steps after a launcher's report, but not by steps after a scheduler's
    signal. The ranks may then go on until they are killed.
    """
    progress = timeline.progress(start, end, 0)
    fatal = timeline.fatal_errors(start, end)
    reports: list[ErrorEvent] = []
    for error, following in zip(fatal, [*(error.offset for error in fatal[1:]), end], strict=False):
        reports += [error] if error.exit else []
        repeats = timeline.first_line_repeats(error.offset + 1, following)
        has_trained = timeline.has_steps(error.offset, following) and progress.trained_again_after(error)
        if repeats and _is_another_launch(timeline, repeats[0][0], end, reports):
            yield Start(*repeats[0])
            reports = []
        elif has_trained and reports and not any("CANCELLED" in report.where.quote.text for report in reports):
            yield Start(timeline.steps(error.offset, following)[0], _after(error).line)
            reports = []


def _after_summaries(timeline: FileTimeline, start: int, end: int) -> Iterator[Start]:
    """Yield a start between two summaries of torchrun from one host. A launch has one summary for each node."""
    fatal = timeline.fatal_errors(start, end)
    summaries = [(index, error.exit) for index, error in enumerate(fatal) if error.exit and error.exit.host]
    for (index, summary), (stop, following) in pairwise(summaries):
        if summary.host == following.host and summary.minute != following.minute:
            last_line = fatal[index].where.quote.line + _SUMMARY_TAIL_LINES
            last = [error for error in fatal[index:stop] if error.where.quote.line <= last_line][-1]
            yield Start(last.offset + 1, last_line + 1)


def _at_restarts(timeline: FileTimeline, start: int, end: int) -> Iterator[Start]:
    """Yield torchrun's restarts. It reports a failed rank in each attempt, but raises its own error only once."""
    fatal = timeline.fatal_errors(start, end)
    reports = [error for error in fatal if error.exit and error.exit.label == "local rank {}"]
    summaries = {error.where.quote.line for error in fatal if "errors.ChildFailedError" in error.where.quote.text}
    for report, following in pairwise(reports if len(summaries) == 1 else []):
        between = timeline.fatal_errors(report.offset, following.offset)
        if following.where.quote.line < min(summaries) and any(error.where.location for error in between):
            yield _after(report)


def _between_tracebacks(timeline: FileTimeline, start: int, end: int) -> Iterator[Start]:
    """Split a part of the log that has only tracebacks to go by, as a file with standard error alone may have.

    A process can fail only once, and the ranks of one launch rarely fail in many different places.
    """
    reported = max((error.offset for error in timeline.errors(start, end) if error.kind == "exit"), default=start)
    failures = [
        error for error in timeline.fatal_errors(reported, end) if error.is_independent and error.where.location
    ]
    places = Counter(rank for rank, _ in {(error.where.rank, error.where.location) for error in failures})
    for error, following in pairwise(failures if max(places.values(), default=0) > _MAX_PLACES_OF_ONE_LAUNCH else []):
        if error.where.location != following.where.location and error.where.error_id != following.where.error_id:
            yield _after(error)


def find_starts(timeline: FileTimeline) -> list[Start]:
    """Return the start of each launch in a file. The first launch starts at the first line."""
    starts = [Start(0, 1), *_at_markers(timeline)]
    for find_more in (_after_failures, _after_summaries, _at_restarts, _between_tracebacks):
        parts = pairwise([*(start.offset for start in starts), maxsize])
        starts = sorted({*starts, *(found for start, end in parts for found in find_more(timeline, start, end))})
    return starts
