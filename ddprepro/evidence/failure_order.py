"""Telling the first real failure from what followed it."""

import re
import signal
from dataclasses import dataclass
from functools import cached_property

from ddprepro.catalog.known_error import KnownError
from ddprepro.evidence.model import Process, RaisedException, describe_returncode, last_user_frame
from ddprepro.evidence.secondary_errors import known_secondary_error
from ddprepro.text import one_line

# How a launcher ends the ranks that are left.
_SENT_BY_LAUNCHERS = (-signal.SIGTERM, -signal.SIGKILL)


@dataclass(frozen=True)
class Failure:
    """An exception, or the death of a process that raised none."""

    process: Process
    raised: RaisedException | None

    @property
    def time(self) -> float:
        return self.raised.time if self.raised else self.process.ended_at

    @cached_property
    def after_effect(self) -> KnownError | None:
        return known_secondary_error(self.raised, self.process.role) if self.raised else None

    @property
    def is_after_effect(self) -> bool:
        return bool(self.after_effect) if self.raised else self.process.returncode in _SENT_BY_LAUNCHERS

    @property
    def location(self) -> str | None:
        frame = last_user_frame(self.raised.frames) if self.raised else None
        return frame.location if frame else None

    def describe(self) -> str:
        if not self.raised:
            return f"{self.process.name} ended with {describe_returncode(self.process.returncode or 0)}, no exception"
        where = f" at {self.location}" if self.location else ""
        # A DataLoader re-raises a worker's exception with the whole traceback as its message.
        message = re.sub(r"(?s)Original Traceback.*\n(?=\w+(Error|Exception))", "", self.raised.message)
        return f"{self.raised.type} in {self.process.name}{where}: {one_line(message)}"


def failures(processes: list[Process]) -> list[Failure]:
    """Every failure, the likeliest cause first."""
    found = [Failure(process, raised) for process in processes for raised in process.raised]
    # A DataLoader ends its own workers, and helpers may fail harmlessly.
    found += [Failure(p, None) for p in processes if p.returncode and not p.raised and p.role in ("rank", "launcher")]

    def order(failure: Failure) -> tuple[int, float]:
        if failure.raised:
            return (3 if failure.is_after_effect else 0), failure.time
        if failure.process.role == "launcher":
            return 4, failure.time
        return (2 if failure.is_after_effect else 0), failure.time

    return sorted(found, key=order)
