"""What is asked of a check, what the command left behind, and what can be found in it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ddprepro.evidence.events import Event, read_frames
from ddprepro.evidence.model import Process, Wait

CheckEnding = Literal["exit", "deadlock", "timeout", "steps", "interrupted"]


@dataclass(frozen=True)
class CheckRequest:
    command: list[str]
    variables: dict[str, str]
    steps: int | None
    timeout: float | None
    end_a_deadlock: bool
    stdout_to_stderr: bool


@dataclass(frozen=True)
class Finding:
    case: str | None  # None for a failure that fits no case
    message: str
    location: str | None
    evidence: list[str]
    fix: str = ""  # empty: the case's own


@dataclass(frozen=True)
class Leftover:
    pid: int
    command: str


@dataclass(frozen=True)
class Observation:
    ending: CheckEnding
    base: Path
    returncode: int | None = None  # None if ddprepro ended the job
    job_status: int = 0  # as a shell would give it, whoever ended the job
    processes: list[Process] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)  # at the last look
    deadlock: list[Wait] = field(default_factory=list)  # when one was proved
    doubts: list[str] = field(default_factory=list)  # why none was proved at the last look
    obstacles: list[str] = field(default_factory=list)  # what stood in the way of a proof at any time
    events: dict[str, list[Event]] = field(default_factory=dict)
    stderr: str = ""
    interrupted_at: float | None = None
    died_of_ctrl_c: bool = False
    left_running: list[Leftover] = field(default_factory=list)
    evidence_lost: str | None = None

    def of(self, kind: str) -> list[Event]:
        return self.events.get(kind, [])

    def location(self, event: Event, key: str = "position") -> str | None:
        return next((frame.location for frame in read_frames(event[key], self.base)), None)


def some_of(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
