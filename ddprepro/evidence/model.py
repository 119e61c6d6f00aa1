"""Data classes for a job's processes, their exceptions, the states of its ranks, and its stalls.

Recordings store ControlFlow, RankState and Stall, so the fields of those classes cannot be renamed.
"""

import signal
from dataclasses import dataclass, field
from typing import Literal

from ddprepro.probe.library_frames import is_library_file
from ddprepro.probe.protocol import Frame, Progress, TrainingVerification


def last_user_frame(frames: list[Frame]) -> Frame | None:
    """Return the innermost frame that is in the user's code, and not in a library."""
    return next((frame for frame in reversed(frames) if not is_library_file(frame.file)), None)


@dataclass(frozen=True)
class RaisedException:
    """An exception that a process of the job did not catch."""

    type: str
    message: str
    frames: list[Frame]
    time: float

    def formatted_frames(self) -> list[str]:
        """Return each frame of the traceback, formatted as Python prints it."""
        return [f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.source}\n' for f in self.frames]


@dataclass
class Process:
    """One Python process of a job: its role, its uncaught exceptions, and how it exited."""

    role: Literal["launcher", "rank", "worker", "helper"] = "helper"
    rank: int | None = None
    world_size: int | None = None  # None until it has initialized a process group
    backend: str | None = None
    built_ddp: bool = False
    steps: int = 0
    training: TrainingVerification = field(default_factory=TrainingVerification)
    raised: list[RaisedException] = field(default_factory=list)
    raised_in_threads: list[RaisedException] = field(default_factory=list)
    returncode: int | None = None
    ended_at: float = 0.0
    was_restarted: bool = False  # True if torchrun restarted this rank in a new process
    node: int = 0
    pid: int = 0

    @property
    def name(self) -> str:
        """The words that messages use for this process, such as "rank 1"."""
        if self.role == "rank":
            return "a rank" if self.rank is None else f"rank {self.rank}"
        return {"launcher": "the launching process", "worker": "a DataLoader worker"}.get(self.role, "a helper process")


@dataclass(frozen=True)
class ControlFlow:
    """The loops, conditions and jumps around a call in the user's source. Each is "file:line", the innermost last."""

    conditions: list[str] = field(default_factory=list)  # each `if` or `except` that encloses the call
    rank_tests: list[str] = field(default_factory=list)  # the `conditions` that are rank-dependent
    loops: list[str] = field(default_factory=list)  # each loop that encloses the call
    resumable: list[str] = field(default_factory=list)  # the `loops` over a range that starts from a variable
    exits: list[str] = field(default_factory=list)  # statements that can leave the `loops` before the data runs out
    rank_exits: list[str] = field(default_factory=list)  # the `exits` that are under a rank-dependent condition
    skips: list[str] = field(default_factory=list)  # statements that can skip the call in the innermost loop
    handlers: list[str] = field(default_factory=list)  # the `skips` that are `except` clauses
    counted: list[str] = field(default_factory=list)  # the `loops` whose length is a constant or a command-line option
    two_sided: list[str] = field(default_factory=list)  # the `conditions` whose other branch calls the same collective


@dataclass(frozen=True)
class RankState:
    """Where one rank was in its latest stack snapshot."""

    rank: int
    call: str | None  # the distributed call that the rank is in, if any
    frame: Frame  # the innermost frame of the user's code
    still_for: float  # seconds without using the CPU
    here_for: float = 0.0  # seconds with the same stack
    alone_for: float = 0.0  # seconds without any of `threads`
    world_size: int = 0
    progress: Progress = field(default_factory=Progress)
    threads: list[str] = field(default_factory=list)  # the rank's other threads that could make a distributed call
    pid: int = 0
    stack: list[Frame] = field(default_factory=list)  # the frames of the user's code
    surroundings: ControlFlow = field(default_factory=ControlFlow)  # the control flow around those frames
    inside: str | None = None  # a wait that cannot be part of a deadlock, such as init_process_group or DataLoader
    workers: list[list[Frame]] = field(default_factory=list)  # the stacks of its DataLoader workers that are fetching
    waits_for_device: bool = False  # Without the probe, such a rank may be waiting for a collective at an earlier line.


@dataclass(frozen=True)
class Stall:
    """A period in which no rank of a node made progress."""

    waits: list[RankState]  # the states of the ranks, from before any of them died or was interrupted
    seconds: float
    is_long: bool  # True if it lasted for --stall seconds, or for as long as `attach` watched
    is_over: bool = False  # True if the ranks made progress again


def describe_returncode(returncode: int) -> str:
    """Return text such as "exit status 1", or the name of the signal for a negative return code."""
    if returncode >= 0:
        return f"exit status {returncode}"
    try:
        return signal.Signals(-returncode).name
    except ValueError:
        return f"signal {-returncode}"
