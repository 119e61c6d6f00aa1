"""At the first collective mismatch, some ranks call a collective that the others do not.

The call is inside an `if` or an `except` block that the others did not enter, or in a loop that they have left, or
their later collectives show that they never call it. The collective may be hidden: a DDP forward pass broadcasts the
buffers, even in eval mode, and FSDP gathers the parameters for each sharded module and for a full state dict. In Flight
Recorder dumps, a skip also shows if a rank has gone on to other process groups at a point where it has always called
this one.

`new_group` counts as a collective. Every rank must call it, even a rank that is not a member of the new process group.
If the ranks' `new_group` calls differ but the job finishes, this rule only gives advice.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import Mismatch, blocking_mismatches
from ddprepro.check.hangs.collective_table import format_mismatch_table
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, RankSet, find_desync
from ddprepro.check.hangs.dump_blockers import report_skip
from ddprepro.check.replicas.parallelism import model_kinds
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_in_training_step, is_point_to_point
from ddprepro.evidence.recording import Recording
from ddprepro.text import format_ranks

_DDP_FIX = (
    "Every rank must call each collective the same number of times. To evaluate on only some ranks, call "
    "`model.module`, which bypasses DDP's collectives."
)


def _explain_new_group(mismatch: Mismatch) -> tuple[str, str, str | None]:
    """Return the location, the reason and the case for a mismatch in the calls to `new_group`."""
    side = mismatch.extra_side or next(side for side in mismatch.sides if side.collective)
    assert side.collective
    members = side.collective.arguments.shape
    reason = f"Only {side.name} called new_group for {members} here. Every rank must call it, even a non-member."
    only_members_call = set(side.ranks) <= set(map(int, re.findall(r"\d+", members)))
    return side.collective.site.frame.location, reason, "new_group_members_only" if only_members_call else None


def _ranks_that_used_to_call(desync: Desync, caller: RankState) -> list[int]:
    """Return the ranks that do not make the caller's call now, although they have made it before."""
    collective = next((each.side.collective for each in desync.rank_sets if each.side and each.state is caller), None)
    if not (collective and collective.site.stack and desync.mismatch):
        return []
    others = [
        side for side in desync.mismatch.sides if not side.collective or side.collective.identity != collective.identity
    ]
    earlier = ((side, side.history.between(1, desync.mismatch.number - 1)) for side in others)
    return [
        rank
        for side, calls in earlier
        if collective.identity in {call.identity for call in calls}
        for rank in side.ranks
    ]


def _blame(desync: Desync, caller: RankState, reason: str, case: str | None = None) -> RuleResult:
    """Return a result at the caller's line. It names no rank if the majority and the earlier calls disagree."""
    skipping, outlying = _ranks_that_used_to_call(desync, caller), desync.outlying_ranks
    suspects = outlying or desync.ranks_in_state(caller)
    if skipping:
        reason += f" {format_ranks(skipping).capitalize()} made this call earlier, but not this time."
        suspects = skipping if set(outlying) <= set(skipping) else []
    fix = _DDP_FIX if caller.call == "DDP.forward" else None
    return replace(desync.to_result(caller.frame.location, reason, case), suspect_ranks=suspects, fix=fix)


def _explain_evaluation(desync: Desync) -> RuleResult | None:
    """Explain a desync in which only some ranks run a DDP forward pass in eval mode."""
    evaluating = [state for state in desync.states if state.call == "DDP.forward" and state.progress.evaluating]
    if not 0 < len(evaluating) < len(desync.states):
        return None
    reason = "DDP's forward pass broadcasts the buffers even in eval mode, so every rank must run it."
    # If every rank is validating, the cause may be data shards of different lengths, which is not this case.
    all_evaluate = all(state.progress.evaluating for state in desync.states)
    case = "rank0_validation" if desync.unshared_rank_conditions(evaluating[0]) or not all_evaluate else None
    return _blame(desync, evaluating[0], reason, case)


def _explain_rank_condition(desync: Desync, uses_fsdp2: bool) -> RuleResult | None:
    """Explain a desync in which one call is guarded by a rank-dependent condition. Two such calls may be a pair."""
    callers = [state for state in desync.states if state.call]
    guarded = {conditions[0]: state for state in callers if (conditions := desync.unshared_rank_conditions(state))}
    if len(guarded) != 1:
        return None
    ((condition, state),) = guarded.items()
    # On some versions of torch, only the wait of a DTensor's collective can be seen, and not which collective it is.
    call = "a collective" if state.call == "wait" else state.call
    reason = f"A rank-dependent condition at {condition} guards the call to {call}. Every rank must call it."
    may_gather = (state.call or "").startswith(("all_gather", "wait"))
    gathers_shards = uses_fsdp2 and may_gather and "state_dict(" in state.frame.source
    return _blame(desync, state, reason, "fsdp_state_dict_on_rank0" if gathers_shards else "rank0_only_collective")


def _explain_branch_in_model(desync: Desync, mismatch: Mismatch) -> RuleResult | None:
    """Explain a desync in which the ranks run the same step, but only some call a module that FSDP has sharded."""
    previous = [side.history.get(mismatch.number - 1) for side in mismatch.sides]
    if len({collective and collective.identity for collective in previous}) > 1:
        return None  # The ranks were already at different places.
    in_model = [
        each
        for each in desync.rank_sets
        if each.state.call == "FSDP.forward" and each.state.frame.function == "forward"
    ]
    in_branch = [each for each in in_model if desync.unshared_conditions(each.state)]
    if not (in_branch and all(is_in_training_step(state) for state in desync.states)):
        return None
    callers = in_branch[0]
    branch = desync.unshared_conditions(callers.state)[-1]
    reason = (
        f"Only {callers.name} took the branch at {branch}. "
        "It calls a module whose parameters FSDP gathers from all ranks."
    )
    return _blame(desync, callers.state, reason, "fsdp_branch_per_rank")


def _is_extra_iteration(callers: RankSet, others: list[RankSet]) -> bool:
    """Return True if the callers run another iteration of a loop that the other ranks have been in and have left."""
    loops, collective = callers.state.surroundings.loops, callers.side and callers.side.collective
    if not (loops and collective) or any(loops[-1] in other.state.surroundings.loops for other in others):
        return False
    number = collective.number
    recent = [other.side.history.between(number - 16, number - 1) for other in others if other.side]
    return all(any(earlier.site.key == collective.site.key for earlier in collectives) for collectives in recent)


def _reason_others_skip(callers: RankSet, desync: Desync, mismatch: Mismatch) -> str | None:
    """Say why the other ranks do not call this collective. One of DDP's own counts only if it is an extra one."""
    state, side = callers.state, callers.side
    others = [other for other in desync.rank_sets if other.state.stack != state.stack]
    if members := side.history.log.members if side else []:  # A rank outside the process group skips nothing.
        others = [other for other in others if not set(members).isdisjoint(other.ranks)]
    if not (side and side.collective and others) or (is_in_training_step(state) and side is not mismatch.extra_side):
        return None
    if any(other.side and other.side.calls_later(side.collective) for other in others):
        return None
    conditions = desync.unshared_conditions(state)
    outside_step = [other.state for other in others if not is_in_training_step(other.state)]
    if conditions and not any(map(desync.unshared_conditions, outside_step)):
        if exception := side.collective.arguments.handling:
            return f"Only {callers.name} called {state.call}, while handling {exception}."
        return f"Only {callers.name} took the branch at {conditions[-1]} that calls {state.call}."
    if side is mismatch.extra_side and _ranks_that_used_to_call(desync, state):
        return f"Only {callers.name} called {state.call} here, so the later collectives are offset."
    if side is mismatch.extra_side:
        return f"{callers.name.capitalize()} made an extra call to {state.call}, so the later collectives are offset."
    if _is_extra_iteration(callers, others):
        return f"The loop at {state.surroundings.loops[-1]} runs more times on {callers.name} than on the other ranks."
    if not any(other.state.call for other in others):
        return f"Only {callers.name} called this collective."
    return None


def _explain(desync: Desync, uses_fsdp2: bool) -> RuleResult | None:
    if desync.mismatch and desync.mismatch.is_in_new_group_calls:
        return desync.to_result(*_explain_new_group(desync.mismatch))
    if any(map(is_point_to_point, desync.states)) or desync.uneven_data:
        return None
    in_model = _explain_branch_in_model(desync, desync.mismatch) if uses_fsdp2 and desync.mismatch else None
    if result := in_model or _explain_evaluation(desync) or _explain_rank_condition(desync, uses_fsdp2):
        return result
    for callers in desync.rank_sets[:8]:
        if desync.mismatch and (skip_reason := _reason_others_skip(callers, desync, desync.mismatch)):
            return _blame(desync, callers.state, skip_reason)
    return None


def find(recording: Recording) -> Iterator[RuleResult]:
    """Yield the cause of a desync, or advice if the job succeeded although its calls to `new_group` differ."""
    if skip := report_skip(recording):
        yield skip
    elif desync := find_desync(recording):
        yield from filter(None, [_explain(desync, "fsdp" in model_kinds(recording))])
    elif all(node.ending == "exit" and node.returncode == 0 for node in recording.nodes):
        for mismatch in blocking_mismatches(recording):
            if mismatch.is_in_new_group_calls:
                location, reason, case = _explain_new_group(mismatch)
                message = f"Collective mismatch at {mismatch.name}. It did not stop the job this time."
                yield RuleResult(message, location, [reason, *format_mismatch_table(mismatch)], case, is_advice=True)


RULE = Rule(
    kind="hang",
    title="Some ranks call a collective that the other ranks skip",
    fix="Every rank must call each collective the same number of times.",
    checks="collective mismatches",
    needs=required_evidence.COLLECTIVES,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ", "loop_left_early"),
    cases=(
        "rank0_only_collective",
        "rank0_validation",
        "new_group_members_only",
        "fsdp_state_dict_on_rank0",
        "fsdp_branch_per_rank",
    ),
    example="""\
collective_skipped at train.py:16
  Collective mismatch at collective 5. ddprepro killed the job.
  rank 0 in barrier at train.py:16: dist.barrier()
  rank 1 in DDP.forward at train.py:11: model(inputs).pow(2).mean().backward()
  A rank-dependent condition at train.py:15 guards the call to barrier. Every rank must call it.
  |   #  rank 0                         rank 1
  ...
  |   4  all_reduce float32[5] line 11  all_reduce float32[5] line 11
  | > 5  barrier line 16 (unfinished)   broadcast int32[3] root=0 line 11 (unfinished)
  Case: rank0_only_collective
  Fix: ...""",
)
