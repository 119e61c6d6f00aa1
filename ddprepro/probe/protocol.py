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
LOOPBACK_VARIABLE = "DDPREPRO_LOOPBACK"
RECORDING_VARIABLE = "DDPREPRO_RECORDING"
# The logs in that folder. A line is {"event": a key of KINDS, "pid", "time", "facts": that class's fields}.
EVENTS = "events"
MEASUREMENTS = "measurements"
# Under --steps, a process makes an empty file PID.MARK in that folder to tell the harness of each of these.
LIMIT_MARK = "stopped"  # it has taken the last step
BLOCKED_MARK = "blocked"  # it has also waited for the other ranks to take theirs
IDLE_MARK = "idle"  # it also has no thread left that could write a file
LOADER_WORKER_MARK = "loader"  # it is a DataLoader's worker, and has been asked to flush its files
FLUSHED_MARK = "flushed"  # it has flushed its files after ENDING_FILE was made
INHERITED = "inherited"  # PID.inherited lists the descriptor and inode of each file that was open at the fork
ENDING_FILE = "ending"  # the harness makes this just before it kills the job
FLUSH_SIGNAL = 61  # SIGRTMAX - 3 on Linux
NOTEBOOK_CELL_PREFIX = "Cell In["  # how the name of a notebook's cell starts, in place of a file's


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str

    @property
    def location(self) -> str:
        return (
            f"{self.file}, line {self.line}"
            if self.file.startswith(NOTEBOOK_CELL_PREFIX)
            else f"{self.file}:{self.line}"
        )


class Event:
    """In each kind, a `position` is the innermost frame of the user's own code."""


@dataclass
class ProcessStarted(Event):
    parent: int
    launched_rank: int | None  # these three are what torchrun's variables say
    launched_world_size: int | None
    restarts: int | None


@dataclass
class ChildStarted(Event):
    """A process of multiprocessing's is about to run its target."""

    spawn_index: int | None
    loader_worker: bool


@dataclass
class ChildLaunched(Event):
    child: int


@dataclass
class ChildExited(Event):
    child: int
    returncode: int


@dataclass
class UncaughtException(Event):
    type: str
    message: str
    frames: list[Frame]
    in_thread: bool = False


@dataclass
class ProcessGroupInitialized(Event):
    rank: int
    world_size: int
    backend: str
    job: str | None = None  # the same on every node; only in a recording of a job that may have several


@dataclass
class DdpCreated(Event):
    """For the first time in this process."""


@dataclass
class OptimizerStepped(Event):
    """For the first time in this process."""


@dataclass
class StepLimitReached(Event):
    """By --steps."""


@dataclass
class ProbeError(Event):
    topic: str  # a value of Topic
    message: str
    is_fatal: bool = False  # it reached the program, which did not catch it


@dataclass
class NotChecked(Event):
    topic: str
    message: str


@dataclass
class CudaUsed(Event):
    how: Literal["queried", "initialised"]
    position: Frame | None


UnpicklableKind = Literal["parametrized", "nonleaf", "received_cuda", "local", "lock", "handle", "other"]


@dataclass
class UnpicklableObject:
    """An object that the pickler refuses, or the library's object that holds one."""

    path: str
    kind: UnpicklableKind
    type: str
    problem: str
    holds: str | None = None  # the type of what was refused, if this only holds it
    name: str = ""  # of a local function or class
    in_dataset: bool = False


@dataclass
class PicklingFailed(Event):
    receiver: str
    objects: list[UnpicklableObject]
    complete: bool  # whether every object was looked at
    position: Frame | None


@dataclass
class UnusedParameters(Event):
    """DDP has raised, because these parameters got no gradient."""

    names: list[str]
    searched: bool = False  # find_unused_parameters was on


@dataclass
class BufferOverwritten(Event):
    name: str
    position: Frame | None


@dataclass
class ModelId:
    """One rank's copy of a model: a DistributedDataParallel, or as `kind` says."""

    number: int  # a DDP's is in the order of building, which ranks share
    rank: int
    group: list[int]  # empty for every rank, which would take quadratic space
    size: int = 0  # of the group
    kind: Literal["ddp", "fsdp", "loose"] = "ddp"  # loose: what one optimizer trains outside any wrapper


@dataclass
class ModelEvent(Event):
    ddp: ModelId


@dataclass
class SharedStorage(ModelEvent):
    memory: dict[str, str]  # by parameter: a name for its memory that is the same throughout one host
    position: Frame | None


@dataclass
class ParameterLayout(Event):
    """The parameters that Weights are of. Names are joined by newlines."""

    number: int
    names: str
    late: str  # those that are trained now, but were frozen or absent when DDP was built
    sizes: list[int]
    epsilon: float = 2.0**-23  # of the least precise
    may_differ: bool = False  # they are shards, or the ranks do not keep in step
    matrices: list[int] = field(default_factory=list)  # the places of loose ones that have two dimensions or more
    made_at: list[Frame | None] = field(default_factory=list)  # for each of the first loose ones
    is_copy: bool = False  # the loose ones were made by copy.deepcopy


UnreducedReason = Literal[
    "never_called", "no_forward", "no_sync", "no_backward", "second_backward", "hooks_lost", "output_unseen", "unused"
]


@dataclass
class UnreducedStep:
    """A step whose last gradients DDP did not reduce."""

    why: UnreducedReason
    gradients: int  # a checksum
    position: Frame | None = None


CLIPPING_FACTOR = "the factor of clipping"  # counts as a setting under FSDP


@dataclass
class Hyperparameter:
    values: list[str]  # for each of the first parameter groups; one, if they agree
    set_at: Frame | None
    set_after: int  # the number of steps by then
    by_scheduler: bool


@dataclass
class StepInputs:
    """What decided a step's result. Checksums are packed as those of Weights."""

    gradients: str  # 0 for a parameter that this optimizer did not update
    settings: dict[str, Hyperparameter]
    before: str = ""  # the weights; this and `state` are empty if the step was not known in time to be sampled
    state: dict[str, int] = field(default_factory=dict)  # the optimizer's, a checksum for each key
    rates: float = 0.0  # the sum of the first group's learning rates in all steps so far
    reductions: int = 0  # backward passes so far that made a collective
    is_reduced: bool = False  # the last of them is known to have been DDP's plain average of these gradients
    shares_weights: bool = False  # each rank updates a part of the weights, and sends it to the others
    crosses: bool = False  # activations have gone from rank to rank
    transfers: bool = False  # by send and recv
    # The rest is since the sample before.
    writes: int = 0  # changes in place that autograd has counted, in all the parameters
    exchanges: list[str] = field(default_factory=list)  # the program's own collectives of the parameters' size
    loaded_weights: Frame | None = None
    loaded_state: Frame | None = None


@dataclass
class WeightChecksums(ModelEvent):
    """After a sampled step. Each string is base64 of little-endian numbers of 32 bits, in the order of the layout."""

    step: int
    layout: int
    checksums: str  # one integer for each parameter, which is exact
    sums: str  # one float for each
    values: str  # floats, as many of each parameter's own as `values_kept` says
    position: Frame | None
    built_at: Frame | None
    unreduced: UnreducedStep | None = None
    inputs: StepInputs | None = None


def values_kept(sizes: list[int]) -> list[int]:
    return [min(size, 1024 // len(sizes)) for size in sizes]


@dataclass
class ParametersRecreated(ModelEvent):
    """Loose parameters were made anew while another model trained on, as those of an inner loop are."""


@dataclass
class NonFinite(ModelEvent):
    """A NaN or an infinity in what a rank worked out alone. The first of each kind since the sample before."""

    step: int
    what: Literal["input", "loss", "gradient"]
    position: Frame | None


@dataclass
class RngStates(ModelEvent):
    """The global generators that a step drew from, each with a checksum of its state afterwards."""

    step: int
    states: dict[str, int]
    seeded_at: Frame | None  # torch's
    position: Frame | None


@dataclass
class WorkerUsedRng(Event):
    """A DataLoader's first worker has ended, and had drawn from torch's generator."""

    rank_pid: int
    given_seed: int
    seed: int  # after any worker_init_fn


@dataclass
class BufferChecksums(ModelEvent):
    """Those that a step changed, other than a normalisation's."""

    step: int
    checksums: dict[str, int]
    updated_at: dict[str, Frame | None]
    is_broadcast: bool


@dataclass
class GradientDropped(Event):
    """A backward went through the result of a collective that autograd does not see."""

    how: Literal["reduced", "gathered", "gathered_with_own"]
    ranks: int
    position: Frame | None
    backward_at: Frame | None


@dataclass
class FileSaved(Event):
    file: str
    steps: int  # the optimizer steps by then
    position: Frame | None
    collectives: int | None = None  # the rank's calls in the default group by then
    read_at: float | None = None  # when this process last opened the file for reading
    sizes: list[int] = field(default_factory=list)  # the numbers of values of the largest tensors that were saved


@dataclass
class SamplerInfo:
    """A plain DistributedSampler."""

    source: int  # a number for its dataset
    replicas: int
    shuffle: bool
    order: int  # what seeds its shuffle
    seed: int | None = None
    made_at: Frame | None = None
    epoch_set_at: Frame | None = None
    rank: int | None = None


@dataclass
class DatasetInfo:
    """What lies under a loader's Subsets."""

    size: int
    contents: int  # a checksum of some of what it holds; 0 if none of that could be found
    split: int  # a checksum of the Subsets' indices; 0 if there is no Subset
    split_at: Frame | None


@dataclass
class TrainingEpoch(ModelEvent):
    """A pass over a DataLoader, one of whose batches was followed by a step."""

    iterable: bool
    workers: int
    size: int | None
    sampler: SamplerInfo | None
    position: Frame | None
    is_unsplit: bool = False  # its sampler is one of torch's that know nothing of ranks
    number: int = 0  # among all of this process's training passes
    built_at: Frame | None = None  # the loader
    dataset: DatasetInfo | None = None
    replaces: bool = False  # its sampler is one of torch's that draw with replacement
    has_epochs: bool = False  # its sampler has a set_epoch, and does not say that shuffling is off
    inner_sampler: SamplerInfo | None = None  # one that another sampler wraps
    worker_seed: int | None = None  # the first worker's


@dataclass
class Samples(Event):
    """Some more from the first training pass."""

    fingerprints: list[int]


@dataclass
class Batches(Event):
    """Some more from one of the first training passes. The probe writes these, and no longer Samples."""

    number: int  # the pass's
    fingerprints: list[list[int]]
    indices: list[list[int]]  # in the Dataset; none if the sampler gave anything but numbers
    is_scrambled: bool  # the sampler's own indices are not in order
    is_last: bool  # the pass ran out, and all of it is recorded
    entries: list[list[int]] = field(default_factory=list)  # checksums of what the dataset lists at those indices


@dataclass
class ModelInputs(ModelEvent):
    """Some more of what went into a wrapper's first forwards: for each step, a fingerprint of each row."""

    steps: list[list[int]]
    position: Frame | None
    share: float | None  # of the values that the training's loaders gave, so far


EVENT_CLASSES: dict[str, type[Event]] = {
    "started": ProcessStarted,
    "became_child": ChildStarted,
    "launched": ChildLaunched,
    "reaped": ChildExited,
    "uncaught": UncaughtException,
    "joined": ProcessGroupInitialized,
    "built_ddp": DdpCreated,
    "stepped": OptimizerStepped,
    "stopped": StepLimitReached,
    "probe_fault": ProbeError,
    "not_checked": NotChecked,
    "cuda_touched": CudaUsed,
    "unpicklable": PicklingFailed,
    "unused": UnusedParameters,
    "buffer_overwritten": BufferOverwritten,
    "shared_storage": SharedStorage,
    "layout": ParameterLayout,
    "weights": WeightChecksums,
    "training_pass": TrainingEpoch,
    "samples": Samples,
    "batches": Batches,
    "inputs": ModelInputs,
    "renewed": ParametersRecreated,
    "non_finite": NonFinite,
    "draws": RngStates,
    "worker_drew": WorkerUsedRng,
    "buffers": BufferChecksums,
    "gradient_dropped": GradientDropped,
    "saved": FileSaved,
}
_NAMES = {kind: name for name, kind in EVENT_CLASSES.items()}


def as_line(event: Event, pid: int, time: float) -> dict[str, object]:
    """For json.dumps(..., default=vars)."""
    return {"event": _NAMES[type(event)], "pid": pid, "time": time, "facts": event}


# These two are the lines of RANK.PID.names, which goes with that rank's rings of calls.

NEW_GROUP = "new_group"  # in place of a group's name, for the making of groups


@dataclass
class ProcessGroupInfo:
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
class StackSnapshot:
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
    in_work_wait: bool = False  # the rank is in `wait()` of a collective's or a transfer's handle, with no time limit


@dataclass
class WorkerSnapshot:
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
class TrainingVerification:
    """PID.learning: what was wrong with a rank's optimizer steps. Only `run` writes it."""

    unreadable: bool = False
    without_gradients: bool = False
    unmoved: bool = False
    nan: bool = False
    unshared: bool = False
    replicas: list[Replica] = field(default_factory=list)
