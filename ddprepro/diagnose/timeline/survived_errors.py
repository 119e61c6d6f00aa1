"""Separating the errors that may have ended a launch from those after which the job continued."""

from bisect import bisect_right
from collections.abc import Sequence

from ddprepro.catalog.signature_phrase_matching import letters_only
from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.model import Quote

_MIN_LATER_STEPS = 2
# Another process may print steps after a fatal error, because Python buffers up to 8 KiB of standard output.
_MAX_BUFFERED_CHARS = 2 * 8192
_MAX_BUFFERED_STEPS = 10
# If a job prints more lines than this after an error, the error did not end it. A failure prints a stack and a summary.
_MAX_LATER_LINES = 200
_MAX_LINES_AFTER_WARNING = 20
_MAX_LINES_AFTER_UNKNOWN_WARNING = 5  # if nothing else shows that the job has failed


def is_new_failure(error: ErrorEvent) -> bool:
    """Return True if an error ends a process, and cannot be explained by an earlier failure of the same launch."""
    if error.exit:
        return error.exit.failed_first and error.exit.signal in ("SIGKILL", "SIGSEGV", "SIGBUS")
    return error.is_independent and error.severity <= Severity.FATAL


class Progress:
    """The training steps and the errors of one launch, with the line that says that it finished."""

    def __init__(self, steps: list[int], errors: Sequence[ErrorEvent], finish: Quote | None, last_line: int) -> None:
        self._steps = steps
        self._errors = errors
        self._finish = finish
        reports = [error for error in errors if error.severity == Severity.REPORTED]
        self._last_line = min((report.where.quote.line for report in reports), default=last_line)
        self._has_failed = any(error.severity <= Severity.FATAL and self._is_at_end(error) for error in errors)
        self._last_new_failure = max((error.offset for error in errors if is_new_failure(error)), default=-1)

    def _steps_after(self, offset: int) -> int:
        return len(self._steps) - bisect_right(self._steps, offset)

    def _is_at_end(self, error: ErrorEvent) -> bool:
        return self._steps_after(error.offset) < _MIN_LATER_STEPS

    def reached_another_ending(self, error: ErrorEvent) -> bool:
        """Return True if the job trained after an error, and then finished or failed for another reason."""
        trained_until = self._steps_after(error.offset) - _MIN_LATER_STEPS
        if trained_until < 0:
            return False
        finished = self._finish and self._finish.offset > error.offset and not self._has_failed
        return bool(finished) or self._steps_after(self._last_new_failure) <= trained_until

    def _continued_after(self, error: ErrorEvent) -> bool:
        if error.severity == Severity.REPORTED:
            return False
        if error.severity == Severity.FATAL:
            later_steps = self._steps_after(error.offset)
            is_beyond_buffer = later_steps >= _MIN_LATER_STEPS and self._steps[-1] - error.offset > _MAX_BUFFERED_CHARS
            is_still_training = later_steps > _MAX_BUFFERED_STEPS and not self._has_failed
            return is_beyond_buffer or is_still_training or self.reached_another_ending(error)
        if not self._is_at_end(error):
            return True
        is_minor = error.severity >= Severity.WARNING
        if self._finish and not self._has_failed and self._steps:
            if self._finish.offset > error.offset:
                return is_minor
            return error.severity != Severity.PRINTED
        later_lines = self._last_line - error.where.quote.line
        if not is_minor:
            return later_lines > _MAX_LATER_LINES and not self._has_failed
        return later_lines > (
            _MAX_LINES_AFTER_WARNING if error.item or self._has_failed else _MAX_LINES_AFTER_UNKNOWN_WARNING
        )

    def split_errors(self) -> tuple[list[ErrorEvent], list[ErrorEvent]]:
        """Return the errors that may have ended the launch, and those that it survived.

        If the job has survived an error before, one more copy of it does not count, unless that copy is fatal.
        """
        survived = {id(error): error for error in self._errors if self._continued_after(error)}
        texts = {_identity(error) for error in survived.values() if not self._is_at_end(error)}
        for error in self._errors:
            if error.severity > Severity.FATAL and _identity(error) in texts:
                survived[id(error)] = error
        return [error for error in self._errors if id(error) not in survived], list(survived.values())


def _identity(error: ErrorEvent) -> tuple[bytes, str | None]:
    return letters_only(error.where.quote.text), error.where.location
