"""The kinds of evidence that rules need, and why a recording may lack each."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ddprepro.check.lineup import compared_ranks
from ddprepro.check.peers import compared_samples, compared_weights, sampled_passes
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Joined, NotChecked, ProbeFault, Stepped, TrainingPass, Unpicklable
from ddprepro.text import counted, name_ranks


@dataclass(frozen=True)
class Need:
    description: str
    after: "Need | None" = None  # without which this one cannot be had
    lack: Callable[[Recording], str | None] = lambda _: None  # why a recording does not have it at all
    gaps: Callable[[Recording], Iterable[str]] = lambda _: ()  # what is missing from one that does
    observers: tuple[str, ...] = ()  # the modules of the probe that supply it
    extent: Callable[[Recording], str] = lambda _: ""  # follows a rule's `checks`

    def lineage(self) -> Iterator["Need"]:
        if self.after:
            yield from self.after.lineage()
        yield self

    def shortfall(self, recording: Recording) -> tuple[bool, list[str]]:
        """Whether a fault could have been seen, and all that stood in the way."""
        reasons: list[str] = []
        for need in self.lineage():
            faults = [fault for fault in recording.of(ProbeFault) if fault.topic in need.observers]
            reasons += [describe_fault(fault) for fault in faults]
            reasons += [
                f"{one.topic}: {one.message}" for one in recording.of(NotChecked) if one.topic in need.observers
            ]
            if faults:
                return False, reasons
            if lack := need.lack(recording):
                return False, [*reasons, lack]
            reasons += need.gaps(recording)
        return True, reasons


def describe_fault(fault: ProbeFault) -> str:
    return f"{fault.topic}: the probe failed ({fault.message})"


def watch_faults(recording: Recording) -> list[str]:
    return [f"stacks: the probe failed ({node.watch_fault})" for node in recording.nodes if node.watch_fault]


def _ranks(recording: Recording) -> set[int]:
    return {joined.rank for joined in recording.of(Joined)}


def _world_size(recording: Recording) -> int:
    return max(joined.world_size for joined in recording.of(Joined))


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
    named = {seen.node for seen in recording.seen(Joined) if seen.event.job}
    if len(recording.nodes) > max(1, len(named)):
        yield "that the recordings are of one run: their ranks fit together, but not all of them joined a group"


def _gaps_in_pickling(recording: Recording) -> Iterator[str]:
    if not all(event.complete for event in recording.of(Unpicklable)):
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
    if any("nccl" in joined.backend for joined in recording.of(Joined)):
        return "deadlock: NCCL's work and transfers cannot be seen, so a hang is shown but not ended"
    if faults := watch_faults(recording):
        return faults[0]
    if obstacles := recording.nodes[0].obstacles:
        return f"deadlock: a hang might have been shown but not proved, as {'; '.join(obstacles)}"
    return None


def _lacks_training(recording: Recording) -> str | None:
    if not any(process.built_ddp for process in recording.processes):
        return "no DistributedDataParallel was built, so parameters and data were not checked"
    if not recording.of(Stepped):
        return "no optimizer step was taken, so parameters and data were not checked"
    return None


def _steps_compared(recording: Recording) -> int:
    return len({peers[0].step for peers in compared_weights(recording)})


def _lacks_epochs(recording: Recording) -> str | None:
    passes = Counter(seen.origin for seen in sampled_passes(recording))
    return "the sampler's epoch: only one was seen" if max(passes.values()) == 1 else None


def _unless(has: Callable[[Recording], object], reason: str) -> Callable[[Recording], str | None]:
    return lambda recording: None if has(recording) else reason


PROBE = Need("the probe in the job's Python processes", lack=_lacks_the_probe, gaps=_gaps_in_the_job)
EXCEPTIONS = Need(
    "each process's uncaught exceptions and exit status",
    after=PROBE,
    observers=("failures",),
    extent=lambda recording: f" in {counted(len(recording.processes), 'Python interpreter')}",
)
PICKLING = Need(
    "a failure to pickle a new process; the search stops after 200,000 objects or 10 s",
    after=PROBE,
    gaps=_gaps_in_pickling,
    observers=("pickling",),
)
GROUP = Need(
    "a process group",
    after=PROBE,
    lack=_unless(_ranks, "no process group was started, so nothing distributed was checked"),
    gaps=_gaps_in_the_group,
    observers=("training",),
)
PROOF = Need(
    "a proof of deadlock, for which every rank must be on one host, on the CPU",
    after=GROUP,
    lack=_lacks_a_proof,
    observers=("stacks", "progress"),
    extent=lambda recording: f" among {name_ranks(_ranks(recording))}",
)
CALLS = Need(
    "two ranks' records of their collective calls, or else where they stick",
    after=GROUP,
    lack=_unless(compared_ranks, "collective calls: no two ranks to compare"),
    observers=("calls", "call_log", "groups", "native_calls", "tally", "completion"),
)
PLACES = Need("samples of the ranks' stacks", after=GROUP, observers=("stacks", "workers", "tally"))
TRAINING = Need("a DDP, and an optimizer step", after=GROUP, lack=_lacks_training, observers=("steps", "wrappers"))
STORAGE = Need("where each parameter's memory is, at the first step", after=TRAINING, observers=("crossing",))
BUFFERS = Need(
    "DDP's broadcasts of buffers; on a GPU, a sampled step after them",
    after=TRAINING,
    observers=("buffers", "forwards"),
)
WEIGHTS = Need(
    "two ranks' parameters after the same sampled step, outside `join()` and torch's post-local-SGD hook",
    after=TRAINING,
    lack=_unless(_steps_compared, "parameters: no two ranks to compare"),
    observers=("parameters", "forwards"),
    extent=lambda recording: f", at {counted(_steps_compared(recording), 'step')}",
)
LOADER = Need(
    "a DataLoader whose batches are followed by steps",
    after=TRAINING,
    lack=_unless(lambda recording: recording.of(TrainingPass), "samplers and samples: no DataLoader fed the training"),
    observers=("data",),
)
SAMPLER = Need(
    "a DistributedSampler in the training DataLoader, not a subclass with its own `__iter__`",
    after=LOADER,
    lack=_unless(sampled_passes, "samplers: training used no plain DistributedSampler"),
)
EPOCHS = Need("two training epochs from a plain DistributedSampler, among the first 20", SAMPLER, _lacks_epochs)
SAMPLES = Need(
    "two ranks' CPU batches from a DataLoader; up to 4,096 samples of the first epoch are hashed",
    after=LOADER,
    lack=_unless(compared_samples, "samples: no two ranks had distinct CPU samples to compare"),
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
