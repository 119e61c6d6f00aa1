"""The kinds of evidence that rules need, and why a recording may lack each."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ddprepro.check.data.rank_samples import comparisons
from ddprepro.check.hangs.collective_matching import compared_ranks
from ddprepro.check.replicas.divergence_search import (
    is_data_parallel,
    left_uncompared,
    settings_compared,
    steps_compared,
)
from ddprepro.check.replicas.group_by_model import by_model_and_step, sampled_passes
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import (
    NotChecked,
    OptimizerStepped,
    PicklingFailed,
    ProbeError,
    ProcessGroupInitialized,
    RngStates,
    TrainingEpoch,
    WeightChecksums,
)
from ddprepro.probe.topics import Topic, topic_label
from ddprepro.text import counted, name_ranks

_MIN_STEPS_OF_DRAWS = 3
_NO_SAMPLER = "samplers: training used no plain DistributedSampler"


@dataclass(frozen=True)
class RequiredEvidence:
    description: str
    after: "RequiredEvidence | None" = None  # without which this one cannot be had
    lack: Callable[[Recording], str | None] = lambda _: None  # why a recording does not have it at all
    gaps: Callable[[Recording], Iterable[str]] = lambda _: ()  # what is missing from one that does
    topics: tuple[Topic, ...] = ()  # the parts of the probe that supply it
    extent: Callable[[Recording], str] = lambda _: ""  # follows a rule's `checks`

    def lineage(self) -> Iterator["RequiredEvidence"]:
        if self.after:
            yield from self.after.lineage()
        yield self

    def shortfall(self, recording: Recording) -> tuple[bool, list[str]]:
        """Whether a fault could have been seen, and all that stood in the way."""
        reasons: list[str] = []
        for need in self.lineage():
            faults = [fault for fault in recording.of(ProbeError) if fault.topic in need.topics]
            reasons += [describe_fault(fault) for fault in faults]
            reasons += [
                f"{topic_label(one.topic)}: {one.message}"
                for one in recording.of(NotChecked)
                if one.topic in need.topics
            ]
            if faults:
                return False, reasons
            if lack := need.lack(recording):
                return False, [*reasons, lack]
            reasons += need.gaps(recording)
        return True, reasons


def describe_fault(fault: ProbeError) -> str:
    return f"{topic_label(fault.topic)}: the probe failed ({fault.message})"


def watch_faults(recording: Recording) -> list[str]:
    return [f"stacks: the probe failed ({node.watch_fault})" for node in recording.nodes if node.watch_fault]


def _ranks(recording: Recording) -> set[int]:
    return {joined.rank for joined in recording.of(ProcessGroupInitialized)}


def _world_size(recording: Recording) -> int:
    return max(joined.world_size for joined in recording.of(ProcessGroupInitialized))


def _lacks_the_probe(recording: Recording) -> str | None:
    if recording.is_attached:
        return "exceptions, parameters and data, for which the job must be started under ddprepro check"
    # A missing event then shows neither that something did not happen, nor that all was well.
    if lost := next((node.evidence_lost for node in recording.nodes if node.evidence_lost), None):
        return f"part of the job, since {lost}"
    if not recording.processes:
        return "the probe never loaded: it needs Python 3.8+ on this host, and a PYTHONPATH that is honoured"
    return None


def _gaps_in_the_job(recording: Recording) -> Iterator[str]:
    if any(node.ending == "cut_off" for node in recording.nodes):
        yield "the end of the job, its exit status and its standard error: the recording stops before them"
    named = {seen.node for seen in recording.seen(ProcessGroupInitialized) if seen.event.job}
    if len(recording.nodes) > max(1, len(named)):
        yield "that the recordings are of one run: their ranks fit together, but not all of them joined a group"


def _gaps_in_pickling(recording: Recording) -> Iterator[str]:
    if not all(event.complete for event in recording.of(PicklingFailed)):
        yield "pickling: the objects were too many to search them all"


def _gaps_in_the_group(recording: Recording) -> Iterator[str]:
    ranks = _ranks(recording)
    if missing := set(range(_world_size(recording))) - ranks:
        here = f"only {name_ranks(ranks)} of {_world_size(recording)} ran here"
        yield f"{here}: --record and --from join the nodes; missing: {name_ranks(missing)}"
    if sum(bool(process.world_size) for process in recording.processes) > len(ranks):
        yield "the command ran several jobs; parameters and data were compared in the first only, and calls in the last"


def _lacks_a_proof(recording: Recording) -> str | None:
    if len(recording.nodes) > 1 or len(_ranks(recording)) < _world_size(recording):
        return "deadlock: no one node has every rank, so a hang is shown but not ended"
    if any("nccl" in joined.backend for joined in recording.of(ProcessGroupInitialized)):
        return "deadlock: NCCL's work and transfers cannot be seen, so a hang is shown but not ended"
    if faults := watch_faults(recording):
        return faults[0]
    if obstacles := recording.nodes[0].obstacles:
        return f"deadlock: a hang might have been shown but not proved, as {'; '.join(obstacles)}"
    return None


def _lacks_training(recording: Recording) -> str | None:
    if recording.of(OptimizerStepped):
        return None
    return "no optimizer step was taken, so parameters and data were not checked"


def _has_a_ddp(recording: Recording) -> bool:
    return any(process.built_ddp for process in recording.processes)


def _lacks_weights(recording: Recording) -> str | None:
    if steps_compared(recording):
        return None
    return next(left_uncompared(recording), "parameters: no two ranks to compare")


def _last_step_sampled(recording: Recording) -> int:
    return max((weights.step for weights in recording.of(WeightChecksums)), default=0)


def _lacks_samples(recording: Recording) -> str | None:
    if any(one.is_ambiguous for one in comparisons(recording)):
        return "samples: the ranks take the same indices and get other values, from their own data or by augmentation"
    return None if comparisons(recording) else "samples: no two ranks had enough distinct samples to compare"


def steps_of_draws(recording: Recording) -> list[list[list[RngStates]]]:
    """For each model that has enough of them."""
    every = by_model_and_step(recording, RngStates).values()
    return [one for one in every if len(one) >= _MIN_STEPS_OF_DRAWS and is_data_parallel(recording, one[0][0])]


def _lacks_buffer_updates(recording: Recording) -> str | None:
    samples = (one for one in recording.of(WeightChecksums) if one.inputs and one.step >= 3 and one.ddp.size > 1)
    if any(is_data_parallel(recording, one) for one in samples):
        return None
    return "updates of buffers: no two ranks with the same weights took enough steps"


def _lacks_epochs(recording: Recording) -> str | None:
    passes = Counter(seen.origin for seen in sampled_passes(recording))
    passes.update(
        seen.origin for seen in recording.seen(TrainingEpoch) if seen.event.has_epochs and not seen.event.sampler
    )
    if not passes:
        return _NO_SAMPLER
    return "the sampler's epoch: only one was seen" if max(passes.values()) == 1 else None


def _unless(has: Callable[[Recording], object], reason: str) -> Callable[[Recording], str | None]:
    return lambda recording: None if has(recording) else reason


PROBE = RequiredEvidence("the probe in the job's Python processes", lack=_lacks_the_probe, gaps=_gaps_in_the_job)
EXCEPTIONS = RequiredEvidence(
    "each process's uncaught exceptions and exit status",
    after=PROBE,
    topics=(Topic.EXCEPTIONS,),
    extent=lambda recording: f" in {counted(len(recording.processes), 'Python interpreter')}",
)
PICKLING = RequiredEvidence(
    "a failure to pickle a new process; the search stops after 200,000 objects or 10 s",
    after=PROBE,
    gaps=_gaps_in_pickling,
    topics=(Topic.PICKLING,),
)
GROUP = RequiredEvidence(
    "a process group",
    after=PROBE,
    lack=_unless(_ranks, "no process group was started, so nothing distributed was checked"),
    gaps=_gaps_in_the_group,
    topics=(Topic.TRAINING_EVENTS,),
)
PROOF = RequiredEvidence(
    "a proof of deadlock, for which every rank must be on one host, on the CPU",
    after=GROUP,
    lack=_lacks_a_proof,
    topics=(Topic.STACKS, Topic.TIMEOUTS),
    extent=lambda recording: f" among {name_ranks(_ranks(recording))}",
)
CALLS = RequiredEvidence(
    "two ranks' records of their collective calls, or else where they stick",
    after=GROUP,
    lack=_unless(compared_ranks, "collective calls: no two ranks to compare"),
    topics=(
        Topic.COLLECTIVES,
        Topic.COLLECTIVE_LOG,
        Topic.PROCESS_GROUPS,
        Topic.DDP_COLLECTIVES,
        Topic.STEP_COUNTERS,
        Topic.COLLECTIVE_STATUS,
    ),
)
PLACES = RequiredEvidence(
    "samples of the ranks' stacks", after=GROUP, topics=(Topic.STACKS, Topic.DATALOADER_WORKERS, Topic.STEP_COUNTERS)
)
SAVES = RequiredEvidence(
    "calls of `torch.save` and safetensors' `save_file`, and files opened with a checkpoint's suffix",
    after=GROUP,
    topics=(Topic.CHECKPOINT_WRITES,),
)
TRAINING = RequiredEvidence(
    "an optimizer step",
    GROUP,
    _lacks_training,
    topics=(
        Topic.OPTIMIZER_STEPS,
        Topic.DDP_CONSTRUCTION,
        Topic.TRAINED_MODELS,
        Topic.UNWRAPPED_PARAMETERS,
        Topic.OBJECT_CREATION,
    ),
)
DDP = RequiredEvidence(
    "a DDP, and an optimizer step", TRAINING, _unless(_has_a_ddp, "shared storage and buffers: no DDP was built")
)
STORAGE = RequiredEvidence(
    "where each parameter's memory is, at the first step", after=DDP, topics=(Topic.SHARED_TENSORS,)
)
BUFFERS = RequiredEvidence(
    "DDP's broadcasts of buffers; on a GPU, a sampled step after them",
    after=DDP,
    topics=(Topic.BUFFER_BROADCASTS, Topic.FORWARD_PASSES),
)
BUFFER_UPDATES = RequiredEvidence(
    "two ranks' buffers after three of the first 32 steps",
    TRAINING,
    _lacks_buffer_updates,
    topics=(Topic.BUFFER_UPDATES,),
)
SAMPLED_STEP = RequiredEvidence(
    "the parameters after a sampled step",
    after=TRAINING,
    lack=_unless(_last_step_sampled, "parameters: none that can be read were trained, as under FSDP1 or DeepSpeed"),
    topics=(
        Topic.PARAMETERS,
        Topic.OPTIMIZER_INPUTS,
        Topic.HYPERPARAMETERS,
        Topic.CHECKPOINT_LOADS,
        Topic.GRADIENT_SYNC,
        Topic.FORWARD_PASSES,
        Topic.USER_COLLECTIVES,
        Topic.GRADIENT_CLIPPING,
    ),
)
FINITE = RequiredEvidence(
    "the parameters after a sampled step, and each rank's losses",
    after=SAMPLED_STEP,
    topics=(Topic.NON_FINITE_VALUES,),
    extent=lambda recording: f", up to step {_last_step_sampled(recording)}",
)
SETTINGS = RequiredEvidence(
    "two ranks' optimizers at the same sampled step",
    after=SAMPLED_STEP,
    lack=_unless(settings_compared, "the optimizers' settings: no two ranks to compare"),
)
WEIGHTS = RequiredEvidence(
    "two ranks' copies of the parameters after the same sampled step, outside `join()` and local SGD",
    after=SAMPLED_STEP,
    lack=_lacks_weights,
    gaps=left_uncompared,
    extent=lambda recording: f", at {counted(steps_compared(recording), 'step')}",
)
GRAPHS = RequiredEvidence(
    "a DDP or FSDP2, and the graphs of the first backward passes after each of the program's collectives",
    after=SAMPLED_STEP,
    lack=_unless(
        lambda recording: any(one.ddp.kind != "loose" for one in recording.of(WeightChecksums)),
        "collectives in the loss: no DDP or FSDP2 was trained",
    ),
    topics=(Topic.AUTOGRAD_GRAPH, Topic.COLLECTIVES),
)
DRAWS = RequiredEvidence(
    f"two ranks' generators after {_MIN_STEPS_OF_DRAWS} of the first 12 steps that start no pass over a loader",
    after=TRAINING,
    lack=_unless(steps_of_draws, "random numbers: no two ranks with the same weights took enough steps"),
    topics=(Topic.RNG_STATE,),
)
LOADER = RequiredEvidence(
    "a DataLoader whose batches are followed by steps",
    after=TRAINING,
    lack=_unless(lambda recording: recording.of(TrainingEpoch), "samplers: no DataLoader fed the training"),
    topics=(Topic.DATALOADER_EPOCHS,),
)
SAMPLER = RequiredEvidence(
    "a DistributedSampler in the training DataLoader, not a subclass with its own `__iter__`",
    after=LOADER,
    lack=_unless(sampled_passes, _NO_SAMPLER),
)
EPOCHS = RequiredEvidence("two training epochs from a sampler that has a `set_epoch`", LOADER, _lacks_epochs)
SAMPLES = RequiredEvidence(
    "two ranks' first 4,096 samples, from a DataLoader or else from the inputs of a DDP or FSDP2",
    after=TRAINING,
    lack=_lacks_samples,
    topics=(Topic.DATALOADER_EPOCHS, Topic.BATCHES, Topic.SAMPLER_INDICES, Topic.MODEL_INPUTS, Topic.FORWARD_PASSES),
)
SHARDS = RequiredEvidence(
    "those samples, and enough of the dataset among them for an overlap to show; or plain DistributedSamplers",
    after=SAMPLES,
    lack=_unless(
        lambda recording: any(one.could_show_overlap for one in comparisons(recording)),
        "overlap of shards: too little of the data was seen, or it is drawn with replacement",
    ),
)


def seen_from_outside(recording: Recording) -> tuple[list[str], list[str]]:
    """What was checked in a job that ran without the probe, and what else was not."""
    if not recording.is_attached:
        return [], []
    logs = [log for node in recording.nodes for log in node.calls.logs]
    stacks, calls = {wait.rank for wait in recording.waits}, compared_ranks(recording)
    checked = [f"the {what} of {name_ranks(ranks)}" for what, ranks in (("stacks", stacks), ("calls", calls)) if ranks]
    gaps = [remark for node in recording.nodes for remark in node.remarks]
    world_size = max([wait.world_size for wait in recording.waits] + [log.world_size for log in logs], default=0)
    if missing := set(range(world_size)) - stacks - {log.rank for log in logs}:
        way = (
            "no dump that can be read"
            if logs
            else "ended, or on another node; --record and check --from join the nodes"
        )
        gaps.append(f"{name_ranks(missing)} of {world_size}: {way}")
    return checked, gaps
