"""Whether a script that ended cleanly did its work, and really trained."""

from collections import Counter, defaultdict

from ddprepro.catalog.case import Case
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.model import Process, last_user_frame
from ddprepro.probe.protocol import Replica
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.text import name_ranks


def _members(world_size: int, evidence: ScriptEvidence) -> list[Process]:
    return [process for process in evidence.processes if process.world_size == world_size]


def thread_failure(evidence: ScriptEvidence) -> Failure | None:
    """Outside the ranks, only the script's own threads count: a kernel or a launcher has others."""
    for process in evidence.processes:
        for raised in process.raised_in_threads:
            if process.role == "rank" or last_user_frame(raised.frames):
                return Failure(process, raised)
    return None


def dead_thread(evidence: ScriptEvidence) -> str | None:
    failure = thread_failure(evidence)
    return f"exit status 0, but a thread died of {failure.describe()}" if failure else None


def unfinished_work(case: Case, world_size: int, evidence: ScriptEvidence) -> str | None:
    members = _members(world_size, evidence)
    duties = {f"joined a process group of {world_size}": {process.rank for process in members}}
    if case.record.trains:
        duties["built a DistributedDataParallel or took a step"] = {p.rank for p in members if p.built_ddp or p.steps}
        duties["took an optimizer step"] = {process.rank for process in members if process.steps}
    duties["printed 'rank N done'"] = set(evidence.output.done_ranks)
    for duty, ranks in duties.items():
        if idle := [rank for rank in range(world_size) if rank not in ranks]:
            return f"exit status 0, but {name_ranks(idle)} never {duty}"
    return None


def false_training(case: Case, world_size: int, evidence: ScriptEvidence) -> str | None:
    """Why steps that every rank took were not data-parallel training."""
    ranks = [process for process in _members(world_size, evidence) if process.steps]
    if not case.record.trains:
        return None
    by_hand = "and exchanged no gradients by hand"
    flaws = {
        "had weights that ddprepro could not read": [p for p in ranks if p.learning.unreadable],
        "stepped an optimizer that never had a gradient from a backward pass": [
            p for p in ranks if p.learning.without_gradients
        ],
        "ended with weights that are NaN": [p for p in ranks if p.learning.nan],
        # One rank's shard may be empty.
        "never changed a weight": ranks if all(p.learning.unmoved for p in ranks) else [],
        f"stepped without a forward through DDP that reduces, {by_hand}": [
            p for p in ranks if p.learning.unshared and p.built_ddp
        ],
        f"never built a DistributedDataParallel or used FSDP, {by_hand}": [p for p in ranks if p.learning.unshared],
        "ended with different weights": _disagreeing(ranks),
    }
    for flaw, guilty in flaws.items():
        if guilty:
            return f"exit status 0, but {name_ranks([p.rank for p in guilty if p.rank is not None])} {flaw}"
    return None


def _disagreeing(ranks: list[Process]) -> list[Process]:
    """The holders of a model whose copies differ. Under join(), those that took fewer steps catch up later."""
    copies: dict[tuple[object, ...], list[tuple[Process, Replica]]] = defaultdict(list)
    for process in ranks:
        alike: Counter[tuple[object, ...]] = Counter()
        for replica in process.learning.replicas:
            kind = (*replica.group, replica.size)
            alike[kind] += 1
            copies[kind, alike[kind], replica.steps].append((process, replica))
    for holders in copies.values():
        if len({replica.checksum for _, replica in holders}) > 1 and not any(r.may_differ for _, r in holders):
            return [process for process, _ in holders]
    return []
