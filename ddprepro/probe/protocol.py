"""The events and files through which the probe reports to the harness. Recordings store them.

Within one format, a kind of event may be added, and so may a field that has a default. No field, key or Literal value
may be renamed, removed or given another meaning. A class may be renamed, because only its key is stored.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1

FOLDER_VARIABLE = "DDPREPRO_EVIDENCE"
CHECK_VARIABLE = "DDPREPRO_CHECK"
CHECK_OF_A_CASE = "case"  # With this value of CHECK_VARIABLE, the probe also does what it does under `run`.
STEPS_VARIABLE = "DDPREPRO_STEPS"
PLAN_VARIABLE = "DDPREPRO_PLAN"  # Only `compare` sets it.
SOURCE_LOG_VARIABLE = "DDPREPRO_SOURCE_LOG"  # Only `reduce` sets it, for the run of the user's own command.
LOOPBACK_VARIABLE = "DDPREPRO_LOOPBACK"
RECORDING_VARIABLE = "DDPREPRO_RECORDING"
# The logs in that folder. A line is {"event": a key of EVENT_CLASSES, "pid", "time", "facts": that class's fields}.
EVENTS = "events"
MEASUREMENTS = "measurements"
# Under --steps, a process makes an empty file PID.MARK in that folder to tell the harness of each of these.
LIMIT_MARK = "stopped"  # It has taken the last step.
BLOCKED_MARK = "blocked"  # It has also waited for the other ranks to take their last step.
IDLE_MARK = "idle"  # It also has no thread left that could write a file.
LOADER_WORKER_MARK = "loader"  # It is a DataLoader worker, and has been asked to flush its files.
FLUSHED_MARK = "flushed"  # It has flushed its files after ENDING_FILE was created.
INHERITED = "inherited"  # PID.inherited lists the descriptor and inode of each file that was open at the fork
ENDING_FILE = "ending"  # The harness creates this file just before it kills the job.
FLUSH_SIGNAL = 61  # SIGRTMAX - 3 on Linux
NOTEBOOK_CELL_PREFIX = "Cell In["  # A frame in a notebook has its cell's name in place of a file's.
MAX_SOURCE_CHARACTERS = 200  # of the line that a frame holds


@dataclass(frozen=True)
class Frame:
    """One line of a stack, with its source text."""

    file: str
    line: int
    function: str
    source: str

    @property
    def location(self) -> str:
        separator = ", line " if self.file.startswith(NOTEBOOK_CELL_PREFIX) else ":"
        return f"{self.file}{separator}{self.line}"


class Event:
    """The base class of events. In each of them, `position` is the innermost frame of the user's own code."""


@dataclass
class ProcessStarted(Event):
    """A Python process has started, or has been forked."""

    parent: int
    launched_rank: int | None  # This and the next two come from torchrun's variables.
    launched_world_size: int | None
    restarts: int | None


@dataclass
class ChildStarted(Event):
    """A child process of multiprocessing is about to run its target."""

    spawn_index: int | None
    loader_worker: bool


@dataclass
class ChildLaunched(Event):
    """This process has started a child with multiprocessing."""

    child: int


@dataclass
class ChildExited(Event):
    """This process has learned the exit status of a child."""

    child: int
    returncode: int


@dataclass
class UncaughtException(Event):
    """An exception ended this process, one of its threads, or a notebook's cell."""

    type: str
    message: str
    frames: list[Frame]
    in_thread: bool = False


@dataclass
class ProcessGroupInitialized(Event):
    """`init_process_group` has returned."""

    rank: int
    world_size: int
    backend: str
    job: str | None = None  # an id that is the same on every node, if the job may have several


@dataclass
class DdpCreated(Event):
    """This process has created its first DistributedDataParallel."""


@dataclass
class OptimizerStepped(Event):
    """This process has taken its first optimizer step."""

    observes_modules: bool = False  # The probe looks for untrained parameters and for modules in eval mode.


@dataclass
class StepLimitReached(Event):
    """The rank has stopped, because it reached the --steps limit."""


@dataclass
class ProbeError(Event):
    """An observer raised an error, or a function that it needs is missing from torch."""

    topic: str  # a value of Topic
    message: str
    is_fatal: bool = False  # The error reached the job's code, which did not catch it.


@dataclass
class NotChecked(Event):
    """An observer left something out. The message says what, and why."""

    topic: str
    message: str


@dataclass
class CudaUsed(Event):
    """This process has asked for the number of GPUs, or has initialised CUDA, for the first time."""

    how: Literal["queried", "initialised"]
    position: Frame | None


UnpicklableKind = Literal["parametrized", "nonleaf", "received_cuda", "local", "lock", "handle", "other"]


@dataclass
class UnpicklableObject:
    """An object that the pickler refuses, or a library's object that holds one."""

    path: str
    kind: UnpicklableKind
    type: str
    problem: str
    holds: str | None = None  # the type of the refused object, if this one only holds it
    name: str = ""  # of a local function or class
    in_dataset: bool = False


@dataclass
class PicklingFailed(Event):
    """multiprocessing could not pickle what it had to send to a new process."""

    receiver: str
    objects: list[UnpicklableObject]
    complete: bool  # The search saw every object.
    position: Frame | None


@dataclass
class UnusedParameters(Event):
    """DDP has raised an error, because these parameters got no gradient."""

    names: list[str]
    searched: bool = False  # find_unused_parameters was on


@dataclass
class BackwardReach(Event):
    """Which of one DDP's parameters a backward pass reached. Only a few of a rank's backward passes have this event."""

    rank: int
    backward: int  # among the rank's backward passes, from 1
    reached: int  # a number of parameters
    missed: int
    names: list[str]  # the first of the missed parameters
    follows_forward: bool  # It is the first backward pass after a forward pass of this DDP outside no_sync().
    searched: bool  # find_unused_parameters is on
    is_static: bool  # static_graph is on


@dataclass
class BufferOverwritten(Event):
    """DDP's broadcast changed a buffer that a backward pass then used."""

    name: str
    position: Frame | None


# "fsdp" is FSDP2. The last two are one optimizer's unwrapped parameters: of a model with DTensors, and of any other.
ModelKind = Literal["ddp", "fsdp", "fsdp1", "deepspeed", "dtensor", "loose"]


@dataclass
class ModelId:
    """Identifies one rank's part of a model."""

    number: int  # Wrappers are numbered in the order of their creation, which is the same on every rank.
    rank: int
    group: list[int]  # the wrapper's data-parallel ranks, or else the device mesh. It is empty for all ranks
    size: int = 0  # of the group. For an unwrapped pipeline stage, it is the number of ranks that hold that stage
    kind: ModelKind = "ddp"


@dataclass
class ModelEvent(Event):
    """The base class of events about one model. The field is called `ddp` for every kind of model."""

    ddp: ModelId


@dataclass
class SharedStorage(ModelEvent):
    """These parameters are in memory that other processes can share."""

    memory: dict[str, str]  # by parameter, a name for its memory that is the same in every process of a node
    position: Frame | None


@dataclass
class ParameterLayout(Event):
    """The parameters in a WeightChecksums event, which all have the same replicas. Names are joined by newlines."""

    number: int
    names: str
    late: str  # the parameters that are trained now, but were frozen or absent when DDP was created
    sizes: list[int]
    epsilon: float = 2.0**-23  # of the least precise dtype
    may_differ: bool = False  # The job uses join() or local SGD. In old recordings, it also marks FSDP shards.
    matrices: list[int] = field(default_factory=list)  # indices of unwrapped parameters with 2 or more dimensions
    made_at: list[Frame | None] = field(default_factory=list)  # for each of the first unwrapped parameters
    is_copy: bool = False  # The unwrapped parameters were created by copy.deepcopy.
    replicas: list[int] = field(default_factory=list)  # the ranks with equal values; empty for the model's group
    is_broadcast: bool = True  # A wrapper made the replicas equal when it was built.
    is_undeclared: bool = False  # The replicas are tensor-parallel peers, which are not in these parameters' mesh.


@dataclass
class ModuleOrigin:
    """The line that created some modules, and the seed of torch's generator at that time."""

    names: list[str]
    created_at: Frame | None
    seed: int
    seeded_at: Frame | None
    loaded_at: Frame | None = None  # the latest call of load_state_dict


@dataclass
class ModuleOrigins(ModelEvent):
    """Where the modules come from, for a model whose replicas no wrapper makes equal."""

    origins: list[ModuleOrigin]


@dataclass
class UntrainedParameters(ModelEvent):
    """What an optimizer has missed in each of its checked steps so far. The lists are empty once that has ended."""

    step: int
    idle: int  # the number of the optimizer's parameters that have no gradient and are not the model's
    trainable: int  # the number of all its parameters that require a gradient
    names: list[str]  # the first of the model's parameters that have a gradient, no optimizer, and never change
    count: int  # of all those parameters
    shapes_match: bool  # Each idle parameter has the shape of one of them.
    owner: ModelKind  # the kind of model that they belong to
    optimizer_at: Frame | None


@dataclass
class TrainedInEvalMode(ModelEvent):
    """After an evaluation, a step has trained a module whose dropout or BatchNorm layers were still in eval mode."""

    step: int
    layers: list[str]  # the first of those layers
    count: int  # of all of them
    position: Frame | None  # the call of `eval()`, or else the step


UnreducedReason = Literal[
    "never_called", "no_forward", "no_sync", "no_backward", "second_backward", "hooks_lost", "output_unseen", "unused"
]


@dataclass
class UnreducedStep:
    """A step that used gradients which DDP did not reduce."""

    why: UnreducedReason
    gradients: int  # a checksum
    position: Frame | None = None


CLIPPING_FACTOR = "the factor of clipping"  # the key under which FSDP's clipping factor is a Hyperparameter


@dataclass
class Hyperparameter:
    """The value of one of an optimizer's hyperparameters, and where it was set."""

    values: list[str]  # one for each of the first parameter groups, or a single one if they agree
    set_at: Frame | None
    set_after: int  # the number of steps that had been taken by then
    by_scheduler: bool


@dataclass
class StepInputs:
    """Everything that decided the result of a step. Checksums are packed as in WeightChecksums."""

    gradients: str  # 0 for a parameter that this optimizer did not update
    settings: dict[str, Hyperparameter]
    before: str = ""  # the weights. This and `state` are empty if the check was requested during the step
    state: dict[str, int] = field(default_factory=dict)  # a checksum for each key of the optimizer's state
    rates: float = 0.0  # the sum of the first group's learning rates in all steps so far
    reductions: int = 0  # backward passes so far that issued a collective
    is_reduced: bool = False  # These gradients are known to be DDP's plain average.
    shares_weights: bool = False  # Each rank updates a part of the weights and sends it to the others.
    crosses: bool = False  # Activations have moved between ranks.
    transfers: bool = False  # The rank has used send or recv.
    # The remaining fields cover the time since the previous checked step.
    writes: int = 0  # in-place changes of the parameters, as autograd counts them
    exchanges: list[str] = field(default_factory=list)  # the user's collectives on tensors of the parameters' size
    loaded_weights: Frame | None = None
    loaded_state: Frame | None = None


@dataclass
class WeightChecksums(ModelEvent):
    """The parameters after a checked step. Each string is base64 of 32-bit little-endian numbers, in layout order."""

    step: int
    layout: int
    checksums: str  # one integer for each parameter, which is exact
    sums: str  # one float for each
    values: str  # floats: as many values of each parameter as `values_kept` says
    position: Frame | None
    built_at: Frame | None
    unreduced: UnreducedStep | None = None
    inputs: StepInputs | None = None


def values_kept(sizes: list[int]) -> list[int]:
    """Return how many values of each parameter a WeightChecksums event keeps."""
    return [min(size, 1024 // len(sizes)) for size in sizes]


@dataclass
class ParametersRecreated(ModelEvent):
    """Unwrapped parameters were created again while another model went on training, as in an inner loop."""


@dataclass
class NonFinite(ModelEvent):
    """The first NaN or infinity since the last checked step, in values that one rank computed by itself."""

    step: int
    what: Literal["input", "loss", "gradient"]
    position: Frame | None


@dataclass
class NonFiniteParameter(ModelEvent):
    """A parameter that was finite before a step, and not after it. On an accelerator, one is summed at every step."""

    step: int
    name: str
    position: Frame | None


@dataclass
class RngStates(ModelEvent):
    """The global generators that a step used, each with a checksum of its state after the step."""

    step: int
    states: dict[str, int]
    seeded_at: Frame | None  # the line that last seeded torch
    position: Frame | None


@dataclass
class WorkerUsedRng(Event):
    """A DataLoader's first worker has exited, and it had used torch's generator."""

    rank_pid: int
    given_seed: int
    seed: int  # after any worker_init_fn


@dataclass
class BufferChecksums(ModelEvent):
    """The buffers that a step changed, apart from those of normalisation layers."""

    step: int
    checksums: dict[str, int]
    updated_at: dict[str, Frame | None]
    is_broadcast: bool


@dataclass
class GradientDropped(Event):
    """A backward pass went through the result of a collective that autograd does not know about."""

    how: Literal["reduced", "gathered", "gathered_with_own"]
    ranks: int
    position: Frame | None
    backward_at: Frame | None


@dataclass
class FileSaved(Event):
    """This process has started to write a checkpoint."""

    file: str
    steps: int  # the optimizer steps by then
    position: Frame | None
    collectives: int | None = None  # the rank's collectives in the default process group by then
    read_at: float | None = None  # when this process last opened the file for reading
    sizes: list[int] = field(default_factory=list)  # the numel of the largest tensors that were saved


@dataclass
class SamplerInfo:
    """The attributes of a DistributedSampler."""

    source: int  # a number for its dataset
    replicas: int
    shuffle: bool
    order: int  # seed + epoch, which seeds the shuffle
    seed: int | None = None
    made_at: Frame | None = None
    epoch_set_at: Frame | None = None
    rank: int | None = None


@dataclass
class DatasetInfo:
    """The dataset under a DataLoader's Subsets."""

    size: int
    contents: int  # a checksum of some of its data, or 0 if none could be read
    split: int  # a checksum of the Subsets' indices; 0 if there is no Subset
    split_at: Frame | None


@dataclass
class TrainingEpoch(ModelEvent):
    """An epoch over a DataLoader, in which an optimizer step followed a batch."""

    iterable: bool
    workers: int
    size: int | None
    sampler: SamplerInfo | None
    position: Frame | None
    is_unsplit: bool = False  # Its sampler is one of torch's that do not split the data between ranks.
    number: int = 0  # among all of this process's training epochs
    built_at: Frame | None = None  # the line that created the DataLoader
    dataset: DatasetInfo | None = None
    replaces: bool = False  # Its sampler is one of torch's, and samples with replacement.
    has_epochs: bool = False  # Its sampler has set_epoch, and does not say that shuffling is off.
    inner_sampler: SamplerInfo | None = None  # a DistributedSampler that another sampler wraps
    worker_seed: int | None = None  # the seed of the first worker


@dataclass
class Samples(Event):
    """Some more from the first training pass."""

    fingerprints: list[int]


@dataclass
class Batches(Event):
    """The next batches of one of the first training epochs."""

    number: int  # of the TrainingEpoch
    fingerprints: list[list[int]]
    indices: list[list[int]]  # into the dataset under any Subsets. It is empty unless the sampler gave integers
    is_scrambled: bool  # The sampler's indices are not in order.
    is_last: bool  # The epoch has ended, and all of it is recorded.
    entries: list[list[int]] = field(default_factory=list)  # checksums of what the dataset lists at those indices


@dataclass
class ModelInputs(ModelEvent):
    """The next inputs of a model's first forward passes: for each step, a fingerprint of each row."""

    steps: list[list[int]]
    position: Frame | None
    share: float | None  # the size of the inputs so far, divided by the size of the DataLoaders' batches


@dataclass
class TensorParallelismUsed(Event):
    """A forward pass has converted an activation to a DTensor on several ranks. No step needs to follow."""

    ranks: int  # the number of tensor-parallel ranks


@dataclass
class TensorParallelInputs(Event):
    """The first inputs of a step, on a rank whose model converts its activations to DTensors."""

    step: int
    peers: list[int]
    samples: int | None  # a fingerprint of the arguments of the outermost module
    replicated: list[int]  # fingerprints of the first tensors that were declared to be equal on all the peers
    position: Frame | None


@dataclass
class PipelineStageCreated(Event):
    """This process has created a stage of torch.distributed.pipelining."""

    index: int
    stages: int
    group: list[int]  # the ranks of this pipeline


@dataclass
class PipelineBatch(Event):
    """The batch from which a pipeline's first stage took its inputs, or its last stage its target."""

    call: int  # among the calls of a schedule's `step` on this rank
    group: list[int]
    is_last_stage: bool
    columns: list[int]  # a fingerprint of each tensor in the batch
    shapes: list[str]  # the dtype and the shape of each
    passed: list[int]  # fingerprints of the inputs or the target, as they were given to `step`
    dataset: int  # DatasetInfo.contents, or 0 if that is unknown
    loader_at: Frame | None
    position: Frame | None


@dataclass
class SavedValue:
    """A summary of the value that a rank has for one key of a distributed checkpoint."""

    checksum: int
    kind: Literal["exact", "floats", "scalar"]  # "floats" is an array, and "scalar" is one float or a string
    shard: str = ""  # the rank's coordinates along the sharded dimensions of a DTensor
    text: str = ""  # the value, if it is a number
    total: float = 0.0  # This and the next are for "floats": the sum, and the most that rounding could change it.
    tolerance: float = 0.0


@dataclass
class DistributedSave(Event):
    """This rank takes part in a save of torch.distributed.checkpoint."""

    number: int  # among the rank's saves in this group
    group: list[int]
    values: dict[str, SavedValue]  # by key. It is empty if the values are saved by another process
    position: Frame | None


@dataclass
class DistributedLoad(Event):
    """This rank has planned a load of torch.distributed.checkpoint. Optimizers are named by their keys."""

    read: list[str]  # the optimizers of which it reads some state
    unread: dict[str, list[str]]  # the names of the saved state, for each optimizer whose given state was empty
    position: Frame | None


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
    "backward_reach": BackwardReach,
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
    "non_finite_parameter": NonFiniteParameter,
    "draws": RngStates,
    "worker_drew": WorkerUsedRng,
    "buffers": BufferChecksums,
    "gradient_dropped": GradientDropped,
    "saved": FileSaved,
    "module_origins": ModuleOrigins,
    "untrained_parameters": UntrainedParameters,
    "trained_in_eval_mode": TrainedInEvalMode,
    "tensor_parallelism": TensorParallelismUsed,
    "tensor_parallel_inputs": TensorParallelInputs,
    "pipeline_stage": PipelineStageCreated,
    "pipeline_batch": PipelineBatch,
    "distributed_save": DistributedSave,
    "distributed_load": DistributedLoad,
}
_NAMES = {kind: name for name, kind in EVENT_CLASSES.items()}


def as_line(event: Event, pid: int, time: float) -> dict[str, object]:
    """Return the event as a line of a log, for `json.dumps(..., default=vars)`."""
    return {"event": _NAMES[type(event)], "pid": pid, "time": time, "facts": event}


# The next three classes are the lines of RANK.PID.names, which explains the numbers in that rank's ring buffers.

NEW_GROUP = "new_group"  # the name of the ring buffer that logs calls of new_group


@dataclass
class ProcessGroupInfo:
    """The process group whose collectives are in one ring buffer."""

    ring: int
    job: str
    rank: int
    world_size: int
    name: str  # a count, from 1, of the groups that have these members
    members: list[int]  # It is empty if the group has every rank.


@dataclass
class CallSite:
    """A stack from which the rank has issued a collective."""

    number: int
    stack: list[Frame]
    via: str  # the torch function that issued the collective, such as "backward"
    evaluating: bool  # A DDP's module was in eval mode.
    library_calls: list[str] = field(default_factory=list)  # the functions between the user's code and torch


@dataclass
class KeySet:
    """The keys that a dict had when the rank issued a collective in a loop over it, or just after iterating over it."""

    number: int
    variable: str
    is_looped: bool
    keys: list[str]  # each as Python writes it, in sorted order


# What follows changes too often to log. Each process replaces a file of its own, PID.NAME, with the latest.


@dataclass
class Progress:
    """Facts about a rank that its stack cannot show. Only `check` fills them in."""

    batches: int | None = None  # so far in the current training epoch
    exhausted: bool = False  # That epoch has run out of batches.
    evaluating: bool = False  # A DDP's module is in eval mode.
    accelerated: bool = True  # The rank uses an accelerator.
    other_backend: bool = False  # It uses a backend other than gloo or NCCL.
    short_timeout: bool = False  # It has set a timeout that is shorter than gloo's default.
    restarts_left: int = 0
    whole_pass: int | None = None  # batches in the latest epoch that ran to its end
    moves: int = 0  # collectives, transfers, batches, backward passes and steps
    unfinished: int = 0  # collectives that are known not to have completed


@dataclass
class StackSnapshot:
    """The contents of PID.stack: where a rank is, and for how long it has been there."""

    pid: int
    rank: int
    world_size: int
    frames: list[Frame]
    progress: Progress
    threads: list[str]  # the names of other threads that could issue a collective
    still_for: float  # seconds without using a CPU
    here_for: float  # seconds with the same stack
    alone_for: float  # seconds without such a thread
    next_due: float  # by the monotonic clock
    in_work_wait: bool = False  # The rank is in `wait()` of a collective's handle, with no time limit.


@dataclass
class WorkerSnapshot:
    """The contents of PID.worker: where a DataLoader worker is."""

    rank_pid: int
    frames: list[Frame]  # It is empty while the worker waits for indices.


@dataclass
class Replica:
    """One rank's replica of a model, after its last step."""

    group: list[int]  # the ranks that have a replica. It is empty for all ranks
    size: int
    steps: int = 0
    checksum: int = 0
    may_differ: bool = False  # It is averaged between steps, as in local SGD, or each rank may own a part of it.


@dataclass
class TrainingVerification:
    """The contents of PID.learning: what was wrong with a rank's optimizer steps. Only `run` writes it."""

    unreadable: bool = False
    without_gradients: bool = False
    unmoved: bool = False  # No step changed a weight.
    nan: bool = False
    unshared: bool = False  # The gradients were not reduced across ranks.
    replicas: list[Replica] = field(default_factory=list)
