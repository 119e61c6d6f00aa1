"""Processes, their exceptions and their waits."""

import signal
from dataclasses import dataclass, field
from typing import Literal

from ddprepro.probe.library_frames import is_library_file
from ddprepro.probe.protocol import Frame, Progress, TrainingVerification


def last_user_frame(frames: list[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if not is_library_file(frame.file)), None)


@dataclass(frozen=True)
class RaisedException:
    type: str
    message: str
    frames: list[Frame]
    time: float

    def route(self) -> list[str]:
        """Each frame, as Python prints it."""
        return [f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.source}\n' for f in self.frames]


@dataclass
class Process:
    role: Literal["launcher", "rank", "worker", "helper"] = "helper"
    rank: int | None = None
    world_size: int | None = None  # set once it has joined a process group
    backend: str | None = None
    built_ddp: bool = False
    steps: int = 0
    learning: TrainingVerification = field(default_factory=TrainingVerification)
    raised: list[RaisedException] = field(default_factory=list)
    raised_in_threads: list[RaisedException] = field(default_factory=list)
    returncode: int | None = None
    ended_at: float = 0.0
    replaced: bool = False  # torchrun started another in its place
    node: int = 0
    pid: int = 0

    @property
    def name(self) -> str:
        if self.role == "rank":
            return "a rank" if self.rank is None else f"rank {self.rank}"
        return {"launcher": "the launching process", "worker": "a DataLoader worker"}.get(self.role, "a helper process")


@dataclass(frozen=True)
class ControlFlow:
    """What the user's source says about the way to a call. Each is a location, and the innermost comes last."""

    conditions: list[str] = field(default_factory=list)  # each `if` around it
    rank_tests: list[str] = field(default_factory=list)  # those of them that look at the rank
    loops: list[str] = field(default_factory=list)
    resumable: list[str] = field(default_factory=list)  # those of them that start from a variable
    exits: list[str] = field(default_factory=list)  # the ways to leave those loops with data to spare
    rank_exits: list[str] = field(default_factory=list)  # those of them that look at the rank
    skips: list[str] = field(default_factory=list)  # the ways to go round the innermost loop without the call
    handlers: list[str] = field(default_factory=list)  # those of them that catch an exception
    counted: list[str] = field(default_factory=list)  # the loops whose length is a constant or an option


@dataclass(frozen=True)
class RankState:
    """Where one rank was at its latest sample. A recording stores it."""

    rank: int
    call: str | None  # the distributed call that it is in, if any
    frame: Frame
    still_for: float  # these three are a StackSample's
    here_for: float = 0.0
    alone_for: float = 0.0
    world_size: int = 0
    progress: Progress = field(default_factory=Progress)
    threads: list[str] = field(default_factory=list)
    pid: int = 0
    stack: list[Frame] = field(default_factory=list)  # the user's own frames
    surroundings: ControlFlow = field(default_factory=ControlFlow)
    inside: str | None = None  # a wait that is no deadlock's: init_process_group, DataLoader
    workers: list[list[Frame]] = field(default_factory=list)  # the stacks of its DataLoader's busy workers


@dataclass(frozen=True)
class Stall:
    """A time in which none of a node's ranks made progress. A recording stores it."""

    waits: list[RankState]  # from before any of them died, or was interrupted
    seconds: float
    is_long: bool  # it lasted for --stall, or for as long as `attach` looked
    is_over: bool = False  # the ranks went on


def describe_returncode(returncode: int) -> str:
    if returncode >= 0:
        return f"exit status {returncode}"
    try:
        return signal.Signals(-returncode).name
    except ValueError:
        return f"signal {-returncode}"
