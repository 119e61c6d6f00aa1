"""The data that each rule needs in a recording, and the reason that a report gives when the data is missing.

A reason is a whole sentence that can be read alone, and it must be true of every job that can get it. Most reasons
therefore say what was recorded, and not what the job did.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

from ddprepro.check.data.rank_samples import shard_comparisons
from ddprepro.check.hangs.collective_matching import compared_ranks
from ddprepro.check.replicas import divergence_search
from ddprepro.check.replicas.group_by_model import events_by_model_and_step, has_wrapper
from ddprepro.check.replicas.not_compared import why_parameters_not_compared
from ddprepro.check.replicas.parallelism import describe_parallelism
from ddprepro.evidence.recording import Recording
from ddprepro.probe import protocol
from ddprepro.probe.error_topics import Topic, topic_label
from ddprepro.probe.protocol import ProcessGroupInitialized, RngStates, TrainingEpoch, WeightChecksums
from ddprepro.text import counted, format_ranks

_MIN_RNG_STEPS = 3
_MIN_BUFFER_STEPS = 3
_NO_SAMPLER = "No training DataLoader was seen to use a plain DistributedSampler."
_ONE_RANK = "Only one rank was recorded, and comparing ranks needs two or more."
_MissingReason = Callable[[Recording], str | None]


@dataclass(frozen=True)
class RequiredEvidence:
    """Data that a recording must have before a rule can detect its problem."""

    description: str  # shown on the rule's page, after "Needs:"
    requires: "RequiredEvidence | None" = None  # the evidence that must be there first
    missing_reason: _MissingReason = lambda _: None  # returns None if the evidence is there
    limitations: Callable[[Recording], Iterable[str]] = lambda _: ()  # what is left out of evidence that is there
    topics: tuple[Topic, ...] = ()  # the topics of the observers that record it
    coverage: Callable[[Recording], str] = lambda _: ""  # how much was checked; shown after the check's label
    applies: Callable[[Recording], bool] = lambda _: (
        True
    )  # If False, the job lacks the feature, and no check is listed.

    def with_prerequisites(self) -> list["RequiredEvidence"]:
        """Return all the evidence that this one requires, the most basic first, and then this one."""
        return [*self.requires.with_prerequisites(), self] if self.requires else [self]

    def evaluate(self, recording: Recording) -> tuple[bool, list[str]]:
        """Return whether the recording has this evidence, and the reasons why anything was not checked.

        If the evidence is missing, the last reason says why.
        """
        reasons: list[str] = []
        for evidence in self.with_prerequisites():
            for event in recording.events_of(protocol.NotChecked):
                if event.topic in evidence.topics:
                    label = topic_label(event.topic)
                    reasons.append(f"{label[0].upper()}{label[1:]}: {event.message}")
            if errors := describe_probe_errors(recording, evidence.topics):
                return False, reasons + errors
            if reason := evidence.missing_reason(recording):
                return False, [*reasons, reason]
            reasons += evidence.limitations(recording)
        return True, reasons


def describe_probe_errors(recording: Recording, topics: Container[str]) -> list[str]:
    """Return a line for each error of the probe in these topics: an exception, or a function that torch lacks."""
    errors = (error for error in recording.events_of(protocol.ProbeError) if error.topic in topics)
    return [f"The probe could not record {topic_label(error.topic)}: {error.message}" for error in errors]


def describe_snapshot_errors(recording: Recording) -> list[str]:
    """Return a line for each node on which ddprepro had an error while it read the ranks' stack snapshots."""
    return [f"ddprepro could not read the stacks: {node.watch_fault}" for node in recording.nodes if node.watch_fault]


def _ranks(recording: Recording) -> set[int]:
    return {event.rank for event in recording.events_of(ProcessGroupInitialized)}


def _world_size(recording: Recording) -> int:
    return max(event.world_size for event in recording.events_of(ProcessGroupInitialized))


def _unless(has_evidence: Callable[[Recording], object], reason: str, compares_ranks: bool = False) -> _MissingReason:
    """Return a `missing_reason` function that gives `reason` unless `has_evidence` returns a true value.

    If the check compares ranks and only one rank was recorded, the function gives that as the reason instead.
    """

    def missing_reason(recording: Recording) -> str | None:
        if has_evidence(recording):
            return None
        return _ONE_RANK if compares_ranks and len(_ranks(recording)) == 1 else reason

    return missing_reason


def _with_parallelism(recording: Recording, reason: str) -> str:
    parallelism = describe_parallelism(recording)
    return f"{reason} The job uses {parallelism}." if parallelism else reason


def _unless_data_parallel(has_evidence: Callable[[Recording], object], reason: str) -> _MissingReason:
    """Do what `_unless` does, for a check that compares the data-parallel ranks of a model."""

    def missing_reason(recording: Recording) -> str | None:
        usual = _unless(has_evidence, reason, compares_ranks=True)(recording)
        models = recording.events_of(protocol.ModelEvent)
        if usual != reason or any(
            each.ddp.size != 1 and divergence_search.is_data_parallel(recording, each) for each in models
        ):
            return usual
        return _with_parallelism(recording, "No two ranks were seen to be data-parallel.")

    return missing_reason


def _why_no_ddp(recording: Recording) -> str | None:
    has_ddp = any(process.built_ddp for process in recording.processes)
    return None if has_ddp else _with_parallelism(recording, "No model was wrapped in DDP.")


def _why_no_probe_data(recording: Recording) -> str | None:
    """If some events were lost, a missing event proves nothing, so no check can pass."""
    if recording.is_attached:
        return "Exceptions, parameters and data are checked only in a job that is started with ddprepro check."
    if cause := next((node.evidence_lost for node in recording.nodes if node.evidence_lost), None):
        return f"Part of the job was not recorded: {cause.rstrip('.')}."
    if not recording.processes:
        return "The probe was not loaded. It loads through PYTHONPATH, in Python 3.8 or later on this node."
    return None


def _recording_limitations(recording: Recording) -> Iterator[str]:
    if any(node.ending == "cut_off" for node in recording.nodes):
        yield "The recording stops before the end of the job, so it lacks the exit status and standard error."
    nodes_with_job_id = {logged.node for logged in recording.logged_events(ProcessGroupInitialized) if logged.event.job}
    if len(recording.nodes) > max(1, len(nodes_with_job_id)):
        yield "The recordings may be of different jobs. Their ranks fit together, but not all of them have a job id."


def _pickling_limitations(recording: Recording) -> Iterator[str]:
    if not all(event.complete for event in recording.events_of(protocol.PicklingFailed)):
        yield "There were too many objects to search all of them for those that cannot be pickled."


def _process_group_limitations(recording: Recording) -> Iterator[str]:
    ranks = _ranks(recording)
    if missing := set(range(_world_size(recording))) - ranks:
        hint = "To check several nodes together, use --record on each, and then --from."
        yield f"Not every rank was seen to initialize the process group (missing: {format_ranks(missing)}). {hint}"
    if sum(bool(process.world_size) for process in recording.processes) > len(ranks):
        yield "The ranks were started again. Parameters and data are from their first start, collectives from the last."


def _why_no_snapshots(recording: Recording) -> str | None:
    return next(iter(describe_snapshot_errors(recording)), None)


def _why_no_deadlock_proof(recording: Recording) -> str | None:
    if len(recording.nodes) > 1 or len(_ranks(recording)) < _world_size(recording):
        return "A deadlock can be proved only if one node records every rank. A hang is still reported."
    if any("nccl" in event.backend for event in recording.events_of(ProcessGroupInitialized)):
        return "A deadlock cannot be proved with NCCL, whose transfers ddprepro cannot see. A hang is still reported."
    if obstacles := "; ".join(obstacle.rstrip(".") for obstacle in recording.nodes[0].obstacles):
        return f"A deadlock could not have been proved: {obstacles}. A hang is still reported."
    return _why_no_snapshots(recording)


def _why_no_replicas(recording: Recording) -> str | None:
    if divergence_search.count_compared_steps(recording):
        return None
    usual = "No two ranks whose parameters must be equal were recorded at the same step."
    return _ONE_RANK if len(_ranks(recording)) == 1 else next(why_parameters_not_compared(recording), usual)


def _last_checked_step(recording: Recording) -> int:
    return max((event.step for event in recording.events_of(WeightChecksums)), default=0)


def _why_no_samples(recording: Recording) -> str | None:
    if any(comparison.is_ambiguous for comparison in shard_comparisons(recording)):
        return "The ranks got different samples at the same indices. They may have different data, or augment it."
    usual = "Too few distinct samples were recorded on the data-parallel ranks."
    return _unless_data_parallel(shard_comparisons, usual)(recording)


def comparable_rng_states(recording: Recording) -> list[list[list[RngStates]]]:
    """Return the ranks' RNG states at each step, for each data-parallel model that has enough steps to compare."""
    models = [steps for steps in events_by_model_and_step(recording, RngStates) if len(steps) >= _MIN_RNG_STEPS]
    return [steps for steps in models if divergence_search.is_data_parallel(recording, steps[0][0])]


def _has_buffer_steps(recording: Recording) -> bool:
    compared = [ranks[0] for steps in events_by_model_and_step(recording, WeightChecksums) for ranks in steps]
    candidates = [weights for weights in compared if weights.inputs and weights.step >= _MIN_BUFFER_STEPS]
    return any(divergence_search.is_data_parallel(recording, weights) for weights in candidates)


def _why_no_two_epochs(recording: Recording) -> str | None:
    logged_epochs = recording.logged_events(TrainingEpoch)
    epochs = Counter(logged.process_key for logged in logged_epochs if logged.event.sampler or logged.event.has_epochs)
    if max(epochs.values(), default=0) > 1:
        return None
    return "Only one epoch was recorded with a sampler that has set_epoch(). Two are needed." if epochs else _NO_SAMPLER


PROBE = RequiredEvidence("the probe in the job's Python processes", None, _why_no_probe_data, _recording_limitations)
EXCEPTIONS = RequiredEvidence(
    "the uncaught exceptions and the exit status of each process",
    PROBE,
    topics=(Topic.EXCEPTIONS,),
    coverage=lambda recording: f"in {counted(len(recording.processes), 'Python interpreter')}",
)
UNUSED_PARAMETERS = RequiredEvidence(
    "DDP's error, and the parameters that had got no gradient by then", EXCEPTIONS, topics=(Topic.UNUSED_PARAMETERS,)
)
PICKLING = RequiredEvidence(
    "a pickling error at the start of a new process; the search for the cause stops after 200,000 objects or 10 s",
    PROBE,
    limitations=_pickling_limitations,
    topics=(Topic.PICKLING,),
)
PROCESS_GROUP = RequiredEvidence(
    "a process group",
    PROBE,
    _unless(_ranks, "No process group was initialized, so the distributed checks had no data."),
    _process_group_limitations,
    topics=(Topic.TRAINING_EVENTS,),
)
DEADLOCK_PROOF = RequiredEvidence(
    "a proof of the deadlock, which is possible only if all ranks run on the CPU of one node",
    PROCESS_GROUP,
    _why_no_deadlock_proof,
    topics=(Topic.STACKS, Topic.TIMEOUTS),
    coverage=lambda recording: f"among {format_ranks(_ranks(recording))}",
)
COLLECTIVES = RequiredEvidence(
    "the recorded collectives of two ranks, or else the stacks of the waiting ranks",
    PROCESS_GROUP,
    _unless(compared_ranks, "No two ranks had recorded collectives that could be compared.", compares_ranks=True),
    topics=(
        *(Topic.COLLECTIVES, Topic.COLLECTIVE_LOG, Topic.COLLECTIVE_STATUS, Topic.DDP_COLLECTIVES),
        *(Topic.PROCESS_GROUPS, Topic.STEP_COUNTERS),
    ),
)
STACK_SNAPSHOTS = RequiredEvidence(
    "stack snapshots of the ranks",
    PROCESS_GROUP,
    _why_no_snapshots,
    topics=(Topic.STACKS, Topic.DATALOADER_WORKERS, Topic.STEP_COUNTERS),
)
CHECKPOINT_WRITES = RequiredEvidence(
    "calls of `torch.save` or safetensors' `save_file`, or opened files that have the extension of a checkpoint",
    PROCESS_GROUP,
    topics=(Topic.CHECKPOINT_WRITES,),
)
OPTIMIZER_STEP = RequiredEvidence(
    "an optimizer step",
    PROCESS_GROUP,
    _unless(lambda recording: recording.events_of(protocol.OptimizerStepped), "No optimizer step was recorded."),
    topics=(
        *(Topic.OPTIMIZER_STEPS, Topic.OBJECT_CREATION),
        *(Topic.DDP_CONSTRUCTION, Topic.TRAINED_MODELS, Topic.UNWRAPPED_PARAMETERS),
        *(Topic.SHARDING_WRAPPERS, Topic.PIPELINE_STAGES),
    ),
)
DDP = RequiredEvidence(
    "a DDP model, and an optimizer step",
    OPTIMIZER_STEP,
    _why_no_ddp,
)
PARAMETER_MEMORY = RequiredEvidence(
    "the memory of each parameter at the first step", DDP, topics=(Topic.SHARED_TENSORS,)
)
BUFFER_BROADCASTS = RequiredEvidence(
    "DDP's broadcasts of buffers; on a GPU, also a checked step after them",
    DDP,
    topics=(Topic.BUFFER_BROADCASTS, Topic.FORWARD_PASSES),
)
BUFFER_UPDATES = RequiredEvidence(
    f"the buffers of two ranks after {_MIN_BUFFER_STEPS} of the first 32 steps",
    OPTIMIZER_STEP,
    _unless_data_parallel(
        _has_buffer_steps,
        f"The data-parallel ranks were recorded for fewer than {_MIN_BUFFER_STEPS} steps.",
    ),
    topics=(Topic.BUFFER_UPDATES,),
)
CHECKED_STEP = RequiredEvidence(
    "the parameters after a checked step",
    OPTIMIZER_STEP,
    _unless(_last_checked_step, "The optimizer holds no parameters that the probe could read and assign to a model."),
    topics=(
        *(Topic.PARAMETERS, Topic.OPTIMIZER_INPUTS, Topic.HYPERPARAMETERS, Topic.CHECKPOINT_LOADS),
        *(Topic.GRADIENT_SYNC, Topic.GRADIENT_CLIPPING, Topic.FORWARD_PASSES, Topic.USER_COLLECTIVES),
    ),
)
LOSSES_AND_PARAMETERS = RequiredEvidence(
    "the parameters after a checked step, and the losses of each rank",
    CHECKED_STEP,
    topics=(Topic.NON_FINITE_VALUES,),
    coverage=lambda recording: f"up to step {_last_checked_step(recording)}",
)
HYPERPARAMETERS = RequiredEvidence(
    "the optimizers of two ranks at the same checked step",
    CHECKED_STEP,
    _unless_data_parallel(
        divergence_search.hyperparameter_comparisons,
        "No two ranks whose hyperparameters must be equal were recorded at the same step.",
    ),
)
REPLICAS = RequiredEvidence(
    "two replicas of the parameters after the same checked step, without `join()` or local SGD",
    CHECKED_STEP,
    _why_no_replicas,
    why_parameters_not_compared,
    coverage=lambda recording: f"at {counted(divergence_search.count_compared_steps(recording), 'step')}",
)
AUTOGRAD_GRAPHS = RequiredEvidence(
    "a model in DDP, FSDP or DeepSpeed, "
    "and the autograd graphs of the first backward passes after each collective in your code",
    CHECKED_STEP,
    _unless(
        lambda recording: any(map(has_wrapper, recording.events_of(WeightChecksums))),
        "No optimizer step was recorded for the parameters of a model in DDP, FSDP or DeepSpeed.",
    ),
    topics=(Topic.AUTOGRAD_GRAPH, Topic.COLLECTIVES),
)
RNG_STATES = RequiredEvidence(
    f"the RNG states of two ranks after {_MIN_RNG_STEPS} of steps 2-12, not counting steps that start an epoch",
    OPTIMIZER_STEP,
    _unless_data_parallel(
        comparable_rng_states,
        f"The RNG states of data-parallel ranks were recorded at fewer than {_MIN_RNG_STEPS} steps. "
        "They are recorded in steps 2-12, apart from steps that start an epoch.",
    ),
    topics=(Topic.RNG_STATE,),
)
DATALOADER = RequiredEvidence(
    "a DataLoader whose batches are followed by optimizer steps",
    OPTIMIZER_STEP,
    _unless(
        lambda recording: recording.events_of(TrainingEpoch),
        "No step of a model's optimizer was seen to follow a batch from a DataLoader.",
    ),
    topics=(Topic.DATALOADER_EPOCHS,),
)
SAMPLER = RequiredEvidence(
    "a DistributedSampler in the training DataLoader, but not a subclass that overrides `__iter__`",
    DATALOADER,
    _unless(lambda recording: any(epoch.sampler for epoch in recording.events_of(TrainingEpoch)), _NO_SAMPLER),
)
TWO_EPOCHS = RequiredEvidence("two training epochs with a sampler that has `set_epoch`", DATALOADER, _why_no_two_epochs)
SAMPLES = RequiredEvidence(
    "the first 4,096 samples of two ranks, from a DataLoader or else from the inputs of a wrapped model",
    OPTIMIZER_STEP,
    _why_no_samples,
    topics=(Topic.DATALOADER_EPOCHS, Topic.BATCHES, Topic.SAMPLER_INDICES, Topic.MODEL_INPUTS, Topic.FORWARD_PASSES),
)
DATA_SHARDS = RequiredEvidence(
    "the first 4,096 samples of two ranks, which must cover enough of the dataset unless DistributedSampler splits it",
    SAMPLES,
    _unless(
        lambda recording: any(comparison.could_show_overlap for comparison in shard_comparisons(recording)),
        "An overlap would not show: too little of the dataset was seen, or it is sampled with replacement.",
    ),
)


def coverage_without_probe(recording: Recording) -> tuple[list[str], list[str]]:
    """Return what was checked and what was not, for `attach` and for dumps. Both lists are empty for other jobs."""
    if not recording.is_attached:
        return [], []
    logs = [log for node in recording.nodes for log in node.calls.logs]
    states = recording.rank_states
    seen = {"stacks": {state.rank for state in states}, "collective calls": compared_ranks(recording)}
    reasons = [remark for node in recording.nodes for remark in node.remarks]
    world_size = max([state.world_size for state in states] + [log.world_size for log in logs], default=0)
    if missing := set(range(world_size)) - seen["stacks"] - {log.rank for log in logs}:
        names = f"{format_ranks(missing)} of {world_size}"
        hint = "A rank may have exited, or be on another node. To join nodes, use --record on each, then check --from."
        reasons.append(f"No dump could be read for {names}." if logs else f"No stack was read for {names}. {hint}")
    return [f"the {data} of {format_ranks(ranks)}" for data, ranks in seen.items() if ranks], reasons
