"""Sorting the failures of a job's processes, so that the root cause comes before the secondary errors."""

import re
import signal
from dataclasses import dataclass
from functools import cached_property

from ddprepro.catalog.evaluate_signature import match_exception
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import built_in_known_errors
from ddprepro.evidence.model import Process, RaisedException, describe_returncode, last_user_frame
from ddprepro.text import one_line

_KILLED_BY_LAUNCHER = (-signal.SIGTERM, -signal.SIGKILL)  # after one rank fails, a launcher kills the others


def describe_exit(returncode: int) -> str:
    return f"exited with status {returncode}" if returncode >= 0 else f"was killed by {describe_returncode(returncode)}"


@dataclass(frozen=True)
class Failure:
    """An uncaught exception in a process, or the abnormal exit of a process that raised none."""

    process: Process
    raised: RaisedException | None

    @property
    def time(self) -> float:
        return self.raised.time if self.raised else self.process.ended_at

    @cached_property
    def secondary_error(self) -> KnownError | None:
        """Return the built-in known error that marks this exception as a secondary error or a wrapper, if any.

        A "possible" match is not enough, because the exception may then be the root cause. It counts only in a process
        whose role is the known error's `certain_in`.
        """
        if not self.raised:
            return None
        frames, last_line = self.raised.formatted_frames(), f"{self.raised.type}: {self.raised.message}"
        for known_error in built_in_known_errors():
            record = known_error.record
            if record.kind in ("after_effect", "wrapper"):
                confidence = match_exception(record.signature, frames, last_line)
                if confidence and (confidence != "possible" or self.process.role == record.certain_in):
                    return known_error
        return None

    @property
    def is_secondary(self) -> bool:
        """Return True if this failure is probably only the result of a failure in another process."""
        return bool(self.secondary_error) if self.raised else self.process.returncode in _KILLED_BY_LAUNCHER

    @property
    def location(self) -> str | None:
        frame = last_user_frame(self.raised.frames) if self.raised else None
        return frame.location if frame else None

    def describe(self) -> str:
        """Describe the failure in one line.

        A DataLoader raises a worker's exception again with the whole traceback in its message. That part is removed.
        """
        if not self.raised:
            return f"{self.process.name} {describe_exit(self.process.returncode or 0)} and raised no exception"
        where = f" at {self.location}" if self.location else ""
        message = re.sub(r"(?s)Original Traceback.*\n(?=\w+(Error|Exception))", "", self.raised.message)
        return f"{self.raised.type} in {self.process.name}{where}: {one_line(message)}"


def _sort_key(failure: Failure) -> tuple[int, float]:
    """Order failures by type, and then by time.

    Real errors come first, then ranks that the launcher may have killed, then secondary errors, and last the exit of
    the launcher itself.
    """
    if not failure.raised and failure.process.role == "launcher":
        return 3, failure.time
    if failure.is_secondary:
        return (2 if failure.raised else 1), failure.time
    return 0, failure.time


def sorted_failures(processes: list[Process]) -> list[Failure]:
    """Return every failure, with the most likely root cause first.

    An exit without an exception counts only for ranks and launchers. A DataLoader kills its own workers, and a helper
    process may fail harmlessly.
    """
    exceptions = [Failure(process, raised) for process in processes for raised in process.raised]
    exited = [process for process in processes if process.returncode and not process.raised]
    exits = [Failure(process, None) for process in exited if process.role in ("rank", "launcher")]
    return sorted(exceptions + exits, key=_sort_key)
