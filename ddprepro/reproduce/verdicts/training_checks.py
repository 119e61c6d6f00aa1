"""Checks that a script that exited cleanly finished its work and did real data-parallel training."""

import re
from collections import Counter, defaultdict

from ddprepro.catalog.case import Case
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.model import Process, last_user_frame
from ddprepro.probe.protocol import Replica
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.text import format_ranks

_RANK_DONE_IN_SOURCE = re.compile(r"""["']rank (\{[^{}]*\}|%[ds]) done""")


def _joined_ranks(world_size: int, evidence: ScriptEvidence) -> list[Process]:
    """Return the processes that joined a process group of the full world size."""
    return [process for process in evidence.processes if process.world_size == world_size]


def thread_failure(evidence: ScriptEvidence) -> Failure | None:
    """Return the first uncaught exception in a thread, or None.

    In a process that is not a rank, only a thread that ran the script's code counts, because a Jupyter kernel or a
    launcher has threads of its own.
    """
    for process in evidence.processes:
        for raised in process.raised_in_threads:
            if process.role == "rank" or last_user_frame(raised.frames):
                return Failure(process, raised)
    return None


def describe_thread_failure(evidence: ScriptEvidence) -> str | None:
    failure = thread_failure(evidence)
    return f"exit status 0, but a thread crashed with {failure.describe()}" if failure else None


def _prints_rank_done(case: Case) -> bool:
    """Return True if a script of the case has the line with which a rank reports that it has finished."""
    return any(_RANK_DONE_IN_SOURCE.search(script.source()) for script in case.scripts)


def describe_unfinished_work(case: Case, world_size: int, evidence: ScriptEvidence) -> str | None:
    """Describe the first thing that every rank must do and some rank did not do, or return None."""
    processes = _joined_ranks(world_size, evidence)
    ranks_by_action = {}
    if case.record.process_group:
        ranks_by_action[f"joined a process group of size {world_size}"] = {process.rank for process in processes}
    if case.record.trains:
        ranks_by_action["built a DDP model or took a step"] = {p.rank for p in processes if p.built_ddp or p.steps}
        ranks_by_action["took an optimizer step"] = {process.rank for process in processes if process.steps}
    is_stopped = evidence.ending == "steps"
    if not is_stopped and (evidence.output.done_ranks or _prints_rank_done(case)):
        ranks_by_action["printed 'rank N done'"] = set(evidence.output.done_ranks)
    for action, ranks in ranks_by_action.items():
        if missing := [rank for rank in range(world_size) if rank not in ranks]:
            return f"exit status 0, but {format_ranks(missing)} never {action}"
    return None


def describe_invalid_training(case: Case, world_size: int, evidence: ScriptEvidence) -> str | None:
    """Describe why the ranks' optimizer steps were not valid data-parallel training, or return None."""
    if not case.record.trains:
        return None
    ranks = [process for process in _joined_ranks(world_size, evidence) if process.steps]
    unsynchronized = [p for p in ranks if p.training.unshared]
    no_manual_sync = "and did not exchange gradients manually"
    ranks_by_problem = {
        "had weights that ddprepro could not read": [p for p in ranks if p.training.unreadable],
        "stepped an optimizer with no gradient from backward()": [p for p in ranks if p.training.without_gradients],
        "ended with NaN weights": [p for p in ranks if p.training.nan],
        # This applies only to all ranks together, because the FSDP shard of one rank may be empty.
        "never changed a weight": ranks if all(p.training.unmoved for p in ranks) else [],
        f"bypassed DDP's gradient synchronization, {no_manual_sync}": [p for p in unsynchronized if p.built_ddp],
        f"used neither DDP nor FSDP, {no_manual_sync}": unsynchronized,
        "ended with different weights": _diverged_ranks(ranks),
    }
    for problem, affected in ranks_by_problem.items():
        if affected:
            return f"exit status 0, but {format_ranks([p.rank for p in affected if p.rank is not None])} {problem}"
    return None


def _diverged_ranks(ranks: list[Process]) -> list[Process]:
    """Return the ranks of the first model whose replicas have diverged, or an empty list.

    Only replicas with the same step count are compared, because under join() a rank with fewer steps catches up later.
    """
    replicas_by_model: dict[tuple[object, ...], list[tuple[Process, Replica]]] = defaultdict(list)
    for process in ranks:
        model_counts: Counter[tuple[object, ...]] = Counter()
        for replica in process.training.replicas:
            model_key = (*replica.group, replica.size)
            model_counts[model_key] += 1
            replicas_by_model[model_key, model_counts[model_key], replica.steps].append((process, replica))
    for replicas in replicas_by_model.values():
        checksums = {replica.checksum for _, replica in replicas}
        if len(checksums) > 1 and not any(replica.may_differ for _, replica in replicas):
            return [process for process, _ in replicas]
    return []
