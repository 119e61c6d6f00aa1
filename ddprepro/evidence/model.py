"""The facts that a verdict is made from."""

import math
import re
import signal
from dataclasses import dataclass, field
from typing import Literal

Ending = Literal["exit", "timeout", "deadlock", "flood"]

_LIBRARY_FILE = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\](python3[\d.]*t?[/\\])|^<(frozen|string)")


def is_library_file(path: str) -> bool:
    return bool(_LIBRARY_FILE.search(path))


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"


def last_user_frame(frames: list[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if not is_library_file(frame.file)), None)


@dataclass(frozen=True)
class Raised:
    type: str
    message: str
    frames: list[Frame]
    time: float


@dataclass(frozen=True)
class Replica:
    """One rank's copy of a model, after its last step."""

    group: list[int]  # the ranks that hold a copy; empty for all of them
    size: int
    steps: int
    checksum: int
    may_differ: bool  # it is averaged between steps, as in local SGD, or each rank may own a part


@dataclass(frozen=True)
class Learning:
    """What was wrong with a rank's optimizer steps."""

    unreadable: bool = False
    without_gradients: bool = False
    unmoved: bool = False
    nan: bool = False
    unshared: bool = False
    replicas: list[Replica] = field(default_factory=list)


@dataclass
class Process:
    role: Literal["launcher", "rank", "worker", "helper"] = "helper"
    rank: int | None = None
    world_size: int | None = None  # set once it has joined a process group
    backend: str | None = None
    built_ddp: bool = False
    steps: int = 0
    learning: Learning = field(default_factory=Learning)
    raised: list[Raised] = field(default_factory=list)
    raised_in_threads: list[Raised] = field(default_factory=list)
    returncode: int | None = None
    ended_at: float = 0.0
    replaced: bool = False  # torchrun started another in its place

    @property
    def name(self) -> str:
        if self.role == "rank":
            return "a rank" if self.rank is None else f"rank {self.rank}"
        return {"launcher": "the launching process", "worker": "a DataLoader worker"}.get(self.role, "a helper process")


@dataclass(frozen=True)
class Wait:
    """Where one rank was at its latest sample."""

    rank: int
    call: str | None  # the distributed call that it is in, if any
    frame: Frame
    still_for: float  # seconds without using a CPU
    here_for: float = 0.0  # seconds with the same stack
    world_size: int = 0
    progress: dict[str, int] = field(default_factory=dict)
    threads: list[str] = field(default_factory=list)  # others, which could make a distributed call
    alone_for: float = math.inf  # seconds without such a thread
    pid: int = 0


@dataclass(frozen=True)
class Output:
    done_ranks: list[int] = field(default_factory=list)
    measurements: dict[str, list[float]] = field(default_factory=dict)
    stderr_matches: dict[str, str] = field(default_factory=dict)  # the text that each declared pattern found
    stderr_tail: str = ""


@dataclass(frozen=True)
class Evidence:
    ending: Ending
    returncode: int | None
    seconds: float = 0.0
    warm: bool = False
    processes: list[Process] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    output: Output = field(default_factory=Output)


def describe_returncode(returncode: int) -> str:
    if returncode >= 0:
        return f"exit status {returncode}"
    try:
        return signal.Signals(-returncode).name
    except ValueError:
        return f"signal {-returncode}"
