"""The plan that the harness gives to a run of `compare`, and the entries that the run's processes log in return.

Nothing here outlives one command, so these formats may change freely. The *first run* is that of the user's command.
The *second run* is the reference or the resumed command. A *file* is a name in the store that the runs share.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ..protocol import Frame

LOG_SUFFIX = ".log"  # Each process appends to PID.log in the run's folder.
# These are the marker files in the run's folder.
DONE_SUFFIX = ".done"  # RANK-WORLD_SIZE.done says that a rank has taken its last step.
PROGRESS_SUFFIX = ".progress"  # RANK-WORLD_SIZE.progress grows by one byte with each step.
GIVEN_UP = "given_up"  # The run cannot go on. A Note says why.
COPY_SUFFIX = ".copy"  # RANK-WORLD_SIZE.copy says that a rank waits until the harness has copied the checkpoint.
COPIED = "copied"


@dataclass(frozen=True)
class Sharing:
    """How the batches of the first run are shared out. Ranks that get the same data have the same *data rank*."""

    first_data_ranks: list[int]
    data_ranks: list[int]  # If it does not have one for each rank of this run, each rank is a data rank of its own.
    ratio: str = "1"  # a fraction: how many batches a rank of the first run takes for one that a rank of this run takes


@dataclass
class Plan:
    """What a run has to record and to replay. The probe reads it from JSON, so nested values are plain data."""

    steps: int | None  # None means all steps
    folder: str = ""
    store: str = ""
    is_first_run: bool = False
    tests_resume: bool = False
    checkpoint_names: list[str] = field(default_factory=list)  # words of the resumed command that may be paths
    runs_to_end: bool = False  # If True, the resumed command gets the files that are there at the end.
    records_lines: bool = False
    has_one_rank: bool = False
    perturbation: float = 0.0  # Each first weight changes by at most this fraction. The sign reverses all changes.
    first_step: int = 1  # the number of this run's first step in the first run
    first_weights: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # each name's FirstWeight, by rank
    own_splits: dict[str, Any] = field(default_factory=dict)  # a HandSplit for each name that only this run splits
    first_world_size: int = 1
    settings: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # each step's ParameterGroups
    loss_factor: float = 1.0
    batch_sharing: dict[str, Any] = field(default_factory=dict)  # a Sharing
    micro_batch_sharing: dict[str, Any] = field(default_factory=dict)  # a Sharing, for `draws` and `inputs`
    epochs: list[dict[str, Any]] = field(default_factory=list)  # "batches" are files; "has_ended"
    epoch_order: list[dict[str, list[int | None]]] = field(default_factory=list)  # by rank and dataset, in `epochs`
    loader_lengths: dict[str, int] = field(default_factory=dict)  # by dataset
    # By step and then by key, the files of each micro-batch and data rank in turn.
    draws: dict[str, dict[str, list[str | None]]] = field(default_factory=dict)
    inputs: dict[str, dict[str, list[str | None]]] = field(default_factory=dict)  # empty unless they are replaced


@dataclass
class Sketch:
    """A fixed random projection of one rank's shard of a tensor. The sketches of the shards add up to the whole's."""

    values: str  # float64 in base64
    squares: float | None  # the sum of the squared elements; None for a partial sum, where those do not add up
    shape: list[int]  # of the whole tensor, or of the whole part
    replica: str  # It is equal on the ranks whose shards make one whole tensor.
    part: int = 0  # for a tensor that the first run splits by hand


@dataclass
class Summary:
    """Sums over the rows of a tensor. They depend neither on the order of the rows nor on the size of the batch."""

    rows: int
    width: int
    sums: list[float]
    squares: float


@dataclass
class Input:
    """One tensor that a model was called with, or the target of a loss function."""

    key: str
    micro_batch: int
    shape: list[int]
    row_checksums: list[int]
    powers: list[float]  # the sums of the elements to the powers of 0 to 3
    summary: Summary
    is_target: bool
    file: str | None
    position: Frame | None


@dataclass
class Loss:
    """The tensor that `backward` was called on. Its value is a sum, divided by `count` and by each of `divisors`.

    The factor of a GradScaler is left out.
    """

    value: float
    divisors: list[float]
    reduction: Literal["mean", "sum"] | None  # None if the autograd graph does not show it
    count: float
    position: Frame | None
    is_model_output: bool = False
    multipliers: list[float] = field(default_factory=list)  # the Python numbers that it or its terms are multiplied by


@dataclass
class ParameterGroup:
    names: list[str]
    settings: dict[str, Any]  # numbers, and lists of numbers


@dataclass
class Draw:
    key: str
    micro_batch: int
    file: str


@dataclass
class Step:
    """What one rank did for one optimizer step."""

    number: int = 0
    rank: int = 0
    world_size: int = 1
    position: Frame | None = None
    is_detailed: bool = True  # If not, there are only a few weights, the settings and the inputs.
    # By name, for weights, other_weights, optimizer_state, unclipped_gradients, gradients and new_weights.
    # They are most of the log, so they follow the step on a line of their own, which is read only when it is needed.
    tensors: dict[str, dict[str, list[Sketch]]] = field(default_factory=dict)
    groups: list[ParameterGroup] = field(default_factory=list)
    scheduler_steps: int | None = None
    scheduler_position: Frame | None = None
    clip_position: Frame | None = None
    inputs: list[Input] = field(default_factory=list)
    unused_inputs: list[Input] = field(default_factory=list)  # of calls that no backward pass of this step reached
    outputs: dict[str, Summary] = field(default_factory=dict)  # by module, in the order in which they returned
    call_positions: dict[str, Frame | None] = field(default_factory=dict)  # of the same modules
    losses: list[Loss] = field(default_factory=list)
    micro_batches: int = 0
    batches: int = 0  # how many it has taken from the loaders that it trains on
    draws: list[Draw] = field(default_factory=list)
    unequal_randomness: list[str] = field(default_factory=list)  # clauses that name what could not be replayed
    random_state: int | None = None  # a checksum of torch's generator, in a step that has dropout
    has_changed_draws: bool = False  # True if replaying has changed a random number
    has_joined_draws: bool = False  # True if such numbers were joined after the model got its inputs
    samples: list[int] = field(default_factory=list)  # under --resumed, their places in the dataset
    may_have_random_data: bool = False  # True if a generator that is not replayed has been used, or may have been
    starts_epoch: bool = False
    own_batch_size: int | None = None  # It is set if the replayed batch is not as large as the job's own.
    is_on_cpu: bool = True
    precision: float = 0.0  # the largest epsilon among the dtypes that the step computed in


@dataclass
class FirstWeight:
    """A parameter or buffer before training. The first run saves it, and the second run says how it was loaded."""

    name: str
    rank: int
    file: str
    shape: list[int]
    offset: list[int] | None  # of a DTensor's shard
    is_parameter: bool
    model_class: str
    size: int = 0  # the number of elements on this rank
    squares: float = 0.0  # their sum of squares. Like `file`, it describes the values from before they were loaded.
    position: Frame | None = None
    outcome: Literal["saved", "equal", "loaded", "joined", "tied", "missing", "other_shape"] = "saved"
    parts: list[int] = field(default_factory=list)  # for a tensor split by hand, the part of each rank of the first run


@dataclass
class Batch:
    """A batch that a DataLoader has given. Epochs are numbered in each process, over all of its datasets."""

    dataset: int
    epoch: int
    file: str | None  # None if the batch could not be stored, or if the epoch has ended
    is_end: bool
    loader_length: int | None


@dataclass
class TrainingEpoch:
    """The batches of this epoch are used for training."""

    epoch: int


@dataclass
class Line:
    """A line that the job has printed."""

    text: str
    step: int
    position: Frame | None


@dataclass
class Checkpoint:
    """The job has saved a file after this many steps."""

    step: int
    is_from_main_thread: bool
    position: Frame | None


@dataclass
class Note:
    """A fact that is logged once."""

    topic: Literal["launcher", "world_size", "dropout", "batch_norm", "unreadable", "loaded", "upload", "error"]
    text: str
    position: Frame | None = None


ENTRY_CLASSES = {entry.__name__: entry for entry in (Step, FirstWeight, Batch, TrainingEpoch, Line, Checkpoint, Note)}
