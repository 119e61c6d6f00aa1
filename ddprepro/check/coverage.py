"""What was checked and what was not, so that silence is not mistaken for health."""

from collections import Counter

from ddprepro.check import silent
from ddprepro.check.observation import Observation
from ddprepro.evidence.waits import name_ranks
from ddprepro.text import counted


def coverage(observation: Observation) -> tuple[list[str], list[str]]:
    # A missing record then shows neither that something did not happen, nor that all was well.
    if observation.evidence_lost:
        return [], [f"part of the job, since {observation.evidence_lost}"]
    if not observation.processes:
        return [], ["the probe never loaded: it needs Python 3.8+ on this host, and a PYTHONPATH that is honoured"]
    checked = [f"exceptions and pickling in {counted(len(observation.processes), 'Python interpreter')}"]
    unchecked = list(
        dict.fromkeys(
            [f"{event['topic']}: the probe failed ({event['message']})" for event in observation.of("probe_fault")]
            + [f"{event['topic']}: {event['message']}" for event in observation.of("not_checked")]
        )
    )
    if not all(event["complete"] for event in observation.of("unpicklable")):
        unchecked.append("pickling: the objects were too many to search them all")
    members = [process for process in observation.processes if process.world_size]
    if not members:
        return checked, [*unchecked, "no process group was started, so nothing distributed was checked"]

    faulty = {event["topic"] for event in observation.of("probe_fault")}
    ranks = sorted({process.rank for process in members if process.rank is not None})
    world_size = max(process.world_size or 0 for process in members)
    if len(ranks) < world_size:
        unchecked.append(
            f"only {name_ranks(ranks)} of {world_size} ran here: each node checks its own, and ends no hang"
        )
    elif any("nccl" in (process.backend or "") for process in members):
        unchecked.append("deadlock: NCCL's work and transfers cannot be seen, so a hang is shown but not ended")
    elif observation.obstacles:
        unchecked.append(
            f"deadlock: a hang might have been shown but not proved, as {'; '.join(observation.obstacles)}"
        )
    elif not faulty & {"stacks", "progress"}:
        checked.append(f"deadlock among {name_ranks(ranks)}")
    if len(members) > len(ranks):
        unchecked.append("the command ran several jobs; ranks were compared with each other in the first only")
    if not any(process.built_ddp for process in members):
        return checked, [*unchecked, "no DistributedDataParallel was built, so parameters and data were not checked"]
    if not observation.of("stepped"):
        return checked, [*unchecked, "no optimizer step was taken, so parameters and data were not checked"]

    steps = {events[0]["step"] for events in silent.compared_steps(observation)}
    passes = Counter(event["pid"] for event in observation.of("training_pass") if event["sampler"])
    if not faulty & {"buffers", "crossing", "steps", "wrappers"}:
        checked.append("buffers between forwards, and shared storage")
    no_loader = None if observation.of("training_pass") else "no DataLoader fed the training"
    for seen, made, why_not in [
        (steps, f"parameters across ranks, at {counted(len(steps), 'step')}", "parameters: no two ranks to compare"),
        (passes, "the sampler's size", "samplers: " + (no_loader or "training used no plain DistributedSampler")),
        (
            max(passes.values(), default=0) > 1,
            "the sampler's epoch",
            "the sampler's epoch: only one was seen" if passes else "",
        ),
        (
            silent.compared_samples(observation),
            "samples across ranks",
            "samples: " + (no_loader or "no two ranks had distinct CPU samples to compare"),
        ),
    ]:
        (checked if seen else unchecked).append(made if seen else why_not)
    return checked, list(filter(None, unchecked))
