"""Separating the errors that may have ended a launch from those after which the job continued."""

from bisect import bisect_right
from collections.abc import Sequence

from ddprepro.catalog.signature_phrase_matching import letters_only
from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.model import Quote
from ddprepro.diagnose.parsers.progress import is_printed_after_any_ending

_MIN_LATER_STEPS = 2
# Another process may print steps after a fatal error, because Python buffers up to 8 KiB of standard output.
_MAX_BUFFERED_CHARS = 2 * 8192
_MAX_BUFFERED_STEPS = 10
# A job that fails prints at most about this many more lines: a native stack, and the summaries of its libraries.
_MAX_LINES_AFTER_ERROR = 100
_MAX_LINES_AFTER_MESSAGE = 20
_MAX_LINES_AFTER_HINT = 5  # for a line that is only marked as an error, if nothing else shows a failure


class Progress:
    """The training steps and the errors of one launch, with the line that says that it finished."""

    def __init__(self, steps: list[int], errors: Sequence[ErrorEvent], finish: Quote | None, last_line: int) -> None:
        self._steps = steps
        self._errors = errors
        self.finish = finish
        self.has_succeeded = finish is not None and not is_printed_after_any_ending(finish.text)
        self._steps_after_reports = {self._steps_after(error.offset) for error in errors if error.ends_launch}
        fatal = [error for error in errors if error.severity <= Severity.FATAL and not self._is_cleanup(error)]
        at_end = [error for error in fatal if self._is_at_end(error)]
        self._has_failed = bool(at_end)
        self._failure_line = min((error.where.quote.line for error in at_end), default=last_line)
        self._last_new_failure = max((error.offset for error in errors if error.is_new_failure), default=-1)
        if at_end and at_end[0].severity == Severity.REPORTED and any(error.is_outside_stop for error in at_end):
            self._last_new_failure = at_end[0].offset  # the job was stopped while it was training

    def _steps_after(self, offset: int) -> int:
        return len(self._steps) - bisect_right(self._steps, offset)

    def _is_at_end(self, error: ErrorEvent) -> bool:
        return self._steps_after(error.offset) < _MIN_LATER_STEPS

    def _is_cleanup(self, error: ErrorEvent) -> bool:
        """Return True if a job that has finished stops one of its own processes."""
        is_after_finish = self.finish is not None and self.finish.offset < error.offset
        return bool(is_after_finish and error.exit and error.exit.signal == "SIGTERM" and not error.is_outside_stop)

    def _reached_another_ending(self, error: ErrorEvent) -> bool:
        """Return True if the job trained after an error, and then finished or failed for another reason."""
        if self.has_succeeded and not self._has_failed:
            return not self._is_at_end(error)
        return self._steps_after(error.offset) - self._steps_after(self._last_new_failure) >= _MIN_LATER_STEPS

    def _trained_long_after(self, error: ErrorEvent) -> bool:
        """Return True if more steps follow an error than the buffer of another process can have held."""
        return not self._is_at_end(error) and self._steps[-1] - error.offset > _MAX_BUFFERED_CHARS

    def trained_again_after(self, report: ErrorEvent) -> bool:
        """Return True if the steps after the report of a failure cannot be late output of the launch that failed."""
        has_many_steps_and_earlier_ones = _MAX_BUFFERED_STEPS < self._steps_after(report.offset) < len(self._steps)
        return (
            has_many_steps_and_earlier_ones or self._trained_long_after(report) or self._reached_another_ending(report)
        )

    def _continued_after_fatal(self, error: ErrorEvent) -> bool:
        """Return True if the job trained for longer than buffered output can explain. It had lost only a helper.

        A job never continues after an error that is next to the report that its launch is over.
        """
        later_steps = self._steps_after(error.offset)
        if self._is_at_end(error) or self._steps_after_reports & {later_steps, later_steps - 1}:
            return False
        is_between_steps = later_steps < len(self._steps) and error.where.rank is None
        is_still_training = (is_between_steps or later_steps > _MAX_BUFFERED_STEPS) and not self._has_failed
        return self._trained_long_after(error) or is_still_training or self._reached_another_ending(error)

    def _continued_after(self, error: ErrorEvent) -> bool:
        if error.severity <= Severity.FATAL:
            return self._is_cleanup(error) or self._continued_after_fatal(error)
        if not self._is_at_end(error):
            return True
        is_minor = error.severity >= Severity.WARNING
        is_confident = error.kind == "cause" and error.confidence != "possible"
        if self.finish and self._steps and not self._has_failed:
            is_message = error.severity == Severity.PRINTED
            if error.offset < self.finish.offset:
                return is_minor or (is_message and self.has_succeeded)
            return not (is_message and error.is_independent)
        later_lines = self._failure_line - error.where.quote.line
        if is_minor:
            return later_lines > (_MAX_LINES_AFTER_MESSAGE if error.item or self._has_failed else _MAX_LINES_AFTER_HINT)
        has_details = error.severity == Severity.CAUGHT or is_confident
        return not self._has_failed and later_lines > (
            _MAX_LINES_AFTER_ERROR if has_details else _MAX_LINES_AFTER_MESSAGE
        )

    def split_errors(self) -> tuple[list[ErrorEvent], list[ErrorEvent]]:
        """Return the errors that may have ended the launch, and those that it survived.

        If the job has trained after an error before, one more copy of it does not count, unless that copy is fatal.
        """
        continued = [self._continued_after(error) for error in self._errors]
        harmless = {_identity(error) for error in self._errors if not self._is_at_end(error)}
        ending: list[ErrorEvent] = []
        survived: list[ErrorEvent] = []
        for error, has_continued in zip(self._errors, continued, strict=True):
            is_repeat = error.severity > Severity.FATAL and _identity(error) in harmless
            (survived if has_continued or is_repeat else ending).append(error)
        return ending, survived


def _identity(error: ErrorEvent) -> tuple[bytes, str | None, int | None]:
    return letters_only(error.where.quote.text), error.where.location, error.where.rank
