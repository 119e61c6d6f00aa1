"""The events of one file in order, from which any part can be selected by its offsets."""

from bisect import bisect_left
from operator import attrgetter

from ddprepro.diagnose.events import ErrorEvent, FileEvents, Severity
from ddprepro.diagnose.reading.launch_markers import LaunchMarkers
from ddprepro.diagnose.timeline.survived_errors import Progress


class FileTimeline:
    """The errors, the training steps and the launch markers of one file."""

    def __init__(self, events: FileEvents, markers: LaunchMarkers) -> None:
        self.events = events
        self.markers = markers
        self._errors = sorted(events.errors, key=attrgetter("offset"))
        self._error_offsets = [error.offset for error in self._errors]
        self._fatal = [error for error in self._errors if error.severity <= Severity.FATAL]
        self._fatal_offsets = [error.offset for error in self._fatal]
        self._steps = sorted(events.steps)
        first_line = markers.first_line_number
        early = (error for error in self._errors if error.where.quote.line <= first_line)
        begins_with_error = any(error.severity <= Severity.PRINTED for error in early)
        repeats = [] if begins_with_error else sorted(events.first_line_repeats)
        self._repeats = [(offset, line) for offset, line in repeats if line > first_line]

    def errors(self, start: int, end: int) -> list[ErrorEvent]:
        return self._errors[bisect_left(self._error_offsets, start) : bisect_left(self._error_offsets, end)]

    def fatal_errors(self, start: int, end: int) -> list[ErrorEvent]:
        return self._fatal[bisect_left(self._fatal_offsets, start) : bisect_left(self._fatal_offsets, end)]

    def steps(self, start: int, end: int) -> list[int]:
        return self._steps[bisect_left(self._steps, start) : bisect_left(self._steps, end)]

    def has_steps(self, start: int, end: int) -> bool:
        return bisect_left(self._steps, end) - bisect_left(self._steps, start) > 1

    def first_line_repeats(self, start: int, end: int) -> list[tuple[int, int]]:
        """Return the offset and the number of each line that repeats the file's first line."""
        return self._repeats[bisect_left(self._repeats, (start,)) : bisect_left(self._repeats, (end,))]

    def progress(self, start: int, end: int, last_line: int) -> Progress:
        """Return the progress of a launch. A line that says that it finished counts only after its last steps."""
        steps = self.steps(start, end)
        after = max(start, steps[-2] if len(steps) > 1 else 0)
        finish = min((quote for quote in self.events.finish_lines if after <= quote.offset < end), default=None)
        return Progress(steps, self.errors(start, end), finish, last_line)
