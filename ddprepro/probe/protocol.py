"""What the probe tells the harness. Both import this, and a recording stores it.

So within one format a field may be added, with a default, and a kind of event may be added; nothing may be renamed,
removed or given another meaning.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1

FOLDER_VARIABLE = "DDPREPRO_EVIDENCE"
CHECK_VARIABLE = "DDPREPRO_CHECK"
STEPS_VARIABLE = "DDPREPRO_STEPS"
RECORDING_VARIABLE = "DDPREPRO_RECORDING"
# The logs in that folder. A line is {"event": a key of KINDS, "pid", "time", "facts": that class's fields}.
EVENTS = "events"
MEASUREMENTS = "measurements"


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"


class Event:
    """In each kind, a `position` is the innermost frame of the user's own code."""


@dataclass
class Started(Event):
    parent: int
    launched_rank: int | None  # these three are what torchrun's variables say
    launched_world_size: int | None
    restarts: int | None


@dataclass
class BecameChild(Event):
    """A process of multiprocessing's is about to run its target."""

    spawn_index: int | None
    loader_worker: bool


@dataclass
class Launched(Event):
    child: int


@dataclass
class Reaped(Event):
    child: int
    returncode: int


@dataclass
class Uncaught(Event):
    type: str
    message: str
    frames: list[Frame]
    in_thread: bool = False


@dataclass
class Joined(Event):
    rank: int
    world_size: int
    backend: str
    job: str | None = None  # the same on every node; only in a recording of a job that may have several


@dataclass
class BuiltDdp(Event):
    """For the first time in this process."""


@dataclass
class Stepped(Event):
    """For the first time in this process."""


@dataclass
class Stopped(Event):
    """By --steps."""


@dataclass
class ProbeFault(Event):
    topic: str  # the observer's module
    message: str


@dataclass
class NotChecked(Event):
    topic: str
    message: str


@dataclass
class CudaTouched(Event):
    how: Literal["queried", "initialised"]
    position: Frame | None


CulpritKind = Literal["parametrized", "nonleaf", "received_cuda", "local", "lock", "handle", "other"]


@dataclass
class Culprit:
    """An object that the pickler refuses, or the library's object that holds one."""

    path: str
    kind: CulpritKind
    type: str
    problem: str
    holds: str | None = None  # the type of what was refused, if this only holds it
    name: str = ""  # of a local function or class
    in_dataset: bool = False


@dataclass
class Unpicklable(Event):
    receiver: str
    objects: list[Culprit]
    complete: bool  # whether every object was looked at
    position: Frame | None


@dataclass
class Unused(Event):
    """DDP has raised, because these parameters got no gradient."""

    names: list[str]
    searched: bool = False  # find_unused_parameters was on


@dataclass
class BufferOverwritten(Event):
    name: str
    position: Frame | None


@dataclass
class Ddp:
    """One rank's copy of a DistributedDataParallel."""

    number: int  # in the order of building, which ranks share
    rank: int
    group: list[int]  # empty for every rank, which would take quadratic space
    size: int = 0  # of the group


@dataclass
class DdpEvent(Event):
    ddp: Ddp


@dataclass
class SharedStorage(DdpEvent):
    memory: dict[str, str]  # by parameter: a name for its memory that is the same throughout one host
    position: Frame | None


@dataclass
class Layout(Event):
    """The parameters that Weights are of. Names are joined by newlines."""

    number: int
    names: str
    late: str  # those that are trained now, but were frozen or absent when DDP was built
    sizes: list[int]


WhyUnreduced = Literal["never_called", "no_forward", "no_sync"]


@dataclass
class Unreduced:
    """A step with no forward before it that would make DDP reduce the gradients."""

    why: WhyUnreduced
    gradients: int  # a checksum


@dataclass
class Weights(DdpEvent):
    """After a sampled step. Each string is base64 of little-endian numbers of 32 bits, in the order of the layout."""

    step: int
    layout: int
    checksums: str  # one integer for each parameter, which is exact
    sums: str  # one float for each
    values: str  # floats, as many of each parameter's own as `values_kept` says
    position: Frame | None
    built_at: Frame | None
    unreduced: Unreduced | None = None


def values_kept(sizes: list[int]) -> list[int]:
    return [min(size, 1024 // len(sizes)) for size in sizes]


@dataclass
class Sampler:
    """A plain DistributedSampler."""

    source: int  # a number for its dataset
    replicas: int
    shuffle: bool
    order: int  # what seeds its shuffle


@dataclass
class TrainingPass(DdpEvent):
    """A pass over a DataLoader, one of whose batches was followed by a step."""

    iterable: bool
    workers: int
    size: int | None
    sampler: Sampler | None
    position: Frame | None
    is_unsplit: bool = False  # its sampler is one of torch's that know nothing of ranks


@dataclass
class Samples(Event):
    """Some more from the first training pass."""

    fingerprints: list[int]


KINDS: dict[str, type[Event]] = {
    "started": Started,
    "became_child": BecameChild,
    "launched": Launched,
    "reaped": Reaped,
    "uncaught": Uncaught,
    "joined": Joined,
    "built_ddp": BuiltDdp,
    "stepped": Stepped,
    "stopped": Stopped,
    "probe_fault": ProbeFault,
    "not_checked": NotChecked,
    "cuda_touched": CudaTouched,
    "unpicklable": Unpicklable,
    "unused": Unused,
    "buffer_overwritten": BufferOverwritten,
    "shared_storage": SharedStorage,
    "layout": Layout,
    "weights": Weights,
    "training_pass": TrainingPass,
    "samples": Samples,
}
_NAMES = {kind: name for name, kind in KINDS.items()}


def as_line(event: Event, pid: int, time: float) -> dict[str, object]:
    """For json.dumps(..., default=vars)."""
    return {"event": _NAMES[type(event)], "pid": pid, "time": time, "facts": event}


# These two are the lines of RANK.PID.names, which goes with that rank's rings of calls.

NEW_GROUP = "new_group"  # in place of a group's name, for the making of groups


@dataclass
class CallGroup:
    ring: int
    job: str
    rank: int
    world_size: int
    name: str  # it counts, from 1, the groups that have these members
    members: list[int]  # empty for every rank


@dataclass
class CallSite:
    number: int
    stack: list[Frame]
    via: str
    evaluating: bool


# What follows changes too often to log. Each process replaces a file of its own, PID.NAME, with the latest.


@dataclass
class Progress:
    """What a stack cannot show. Only `check` fills it in."""

    batches: int | None = None  # from the DataLoader's pass that feeds the training
    exhausted: bool = False
    evaluating: bool = False
    accelerated: bool = True
    other_backend: bool = False
    short_timeout: bool = False
    restarts_left: int = 0
    whole_pass: int | None = None  # batches in the latest pass that ran to its end
    moves: int = 0  # collectives, transfers, batches, backward passes and steps
    unfinished: int = 0  # collectives that are known not to have completed


@dataclass
class StackSample:
    """PID.stack"""

    pid: int
    rank: int
    world_size: int
    frames: list[Frame]
    progress: Progress
    threads: list[str]  # others, which could make a distributed call
    still_for: float  # seconds without using a CPU
    here_for: float  # seconds with the same stack
    alone_for: float  # seconds without such a thread
    next_due: float  # by the monotonic clock


@dataclass
class WorkerSample:
    """PID.worker"""

    rank_pid: int
    frames: list[Frame]  # none while it waits for work


@dataclass
class Replica:
    """One rank's copy of a model, after its last step."""

    group: list[int]  # the ranks that hold a copy; empty for all of them
    size: int
    steps: int = 0
    checksum: int = 0
    may_differ: bool = False  # it is averaged between steps, as in local SGD, or each rank may own a part


@dataclass
class Learning:
    """PID.learning: what was wrong with a rank's optimizer steps. Only `run` writes it."""

    unreadable: bool = False
    without_gradients: bool = False
    unmoved: bool = False
    nan: bool = False
    unshared: bool = False
    replicas: list[Replica] = field(default_factory=list)
