"""At the first collective mismatch, some ranks call a collective that the others do not.

The call is inside an `if` or an `except` block that the others did not enter, or in a loop that they have left, or
their later collectives show that they never call it. The collective may be hidden: a DDP forward pass broadcasts the
buffers, even in eval mode, and FSDP gathers the parameters for each sharded module and for a full state dict. In Flight
Recorder dumps, a skip also shows if a rank has gone on to other process groups at a point where it has always called
this one.

If a loop only runs more times on some ranks, the finding names a suspect rank only if most ranks agree with each other.
If the ranks that call the collective have a process group of their own, the call may just lack its `group` argument.
The finding then gives both causes.

`new_group` counts as a collective. Every rank must call it, even a rank that is not a member of the new process group.
If the ranks' `new_group` calls differ but the job finishes, this rule only gives advice.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import Mismatch, MismatchSide, blocking_mismatches
from ddprepro.check.hangs.collective_table import format_mismatch_table
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, RankSet, find_desync
from ddprepro.check.hangs.dump_blockers import report_skip
from ddprepro.check.replicas.parallelism import model_kinds
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import Collective
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_in_training_step, is_point_to_point
from ddprepro.evidence.recording import Recording
from ddprepro.probe.library_frames import DDP_AND_FSDP_CALLS
from ddprepro.text import format_ranks, join_with_limit

_DDP_FIX = (
    "Every rank must call each collective the same number of times. To evaluate on only some ranks, call "
    "`model.module`, which bypasses DDP's collectives."
)
_LOOP_FIX = "Run the loop equally often on every rank, and make all ranks agree on any decision to leave it."
_EVALUATION_LOOP_FIX = (
    "Give every rank the same number of batches, or evaluate through `model.module`, which calls no collective."
)
_GROUP_FIX = "If the call is meant for that process group, pass it as `group`. Otherwise call it on every rank."


def _members(side: MismatchSide) -> set[int]:
    """Return the members of the process group that this side passed to `new_group`."""
    return set(map(int, re.findall(r"\d+", side.collective.arguments.shape if side.collective else "")))


def _explain_new_group(mismatch: Mismatch) -> tuple[str, str, str | None]:
    """Return the location, the reason and the case for a mismatch in the calls to `new_group`."""
    callers = [side for side in mismatch.sides if side.collective]
    side = mismatch.extra_side or callers[0]
    assert side.collective
    location, members = side.collective.site.frame.location, side.collective.arguments.shape
    if len(callers) > 1 and not mismatch.extra_side and not all(set(each.ranks) <= _members(each) for each in callers):
        reason = f"Only {side.name} called new_group for {members} here, and the other ranks for other members."
        return (
            location,
            f"{reason} The evidence does not show whether a call was skipped, or their order differs.",
            None,
        )
    reason = f"Only {side.name} called new_group for {members} here. Every rank must call it, even a non-member."
    return location, reason, "new_group_members_only" if set(side.ranks) <= _members(side) else None


def _side_of(desync: Desync, state: RankState) -> MismatchSide | None:
    return next(each.side for each in desync.rank_sets if each.state is state)


def _last_shared_collective(desync: Desync) -> Collective | None:
    """Return the collective just before the mismatch, if every rank called it from the same place."""
    if not desync.mismatch:
        return None
    previous = [side.history.get(desync.mismatch.number - 1) for side in desync.mismatch.sides]
    return previous[0] if len({each and each.identity for each in previous}) == 1 else None


def _ranks_that_used_to_call(desync: Desync, caller: RankState) -> list[int]:
    """Return the ranks that do not make the caller's call now, although they have made it before."""
    caller_side = _side_of(desync, caller)
    collective = caller_side.collective if caller_side else None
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
    # A forward pass that the other ranks also run is part of training, which must go through the wrapper.
    may_evaluate = caller.call == "DDP.forward" and (caller.progress.evaluating or not skipping)
    return desync.to_result(
        caller.frame.location, reason, case, suspects, _DDP_FIX if may_evaluate and not case else None
    )


def _explain_extra_iteration(desync: Desync, callers: RankSet, fix: str) -> RuleResult:
    """Return a result for a loop of different lengths. Only a majority can show which of the lengths is wrong."""
    flow = callers.state.surroundings
    reason = f"The loop at {flow.loops[-1]} runs more times on {callers.name} than on the other ranks."
    if flow.exits:
        reason += f" Its length may differ, or they may have left it at {join_with_limit(flow.exits)}."
    return desync.to_result(callers.state.frame.location, reason, fix=fix)


def _explain_evaluation(desync: Desync) -> RuleResult | None:
    """Explain a desync in which only some ranks run a DDP forward pass in eval mode."""
    evaluating = [state for state in desync.states if state.call == "DDP.forward" and state.progress.evaluating]
    if not 0 < len(evaluating) < len(desync.states):
        return None
    previous, loops = _last_shared_collective(desync), evaluating[0].surroundings.loops
    if (
        previous
        and loops
        and loops[-1] in previous.site.surroundings.loops
        and not desync.unshared_conditions(evaluating[0])
    ):
        if previous.site.via == "backward":
            return None  # Every rank trains in eval mode.
        callers = next(each for each in desync.rank_sets if each.state is evaluating[0])
        return _explain_extra_iteration(desync, callers, _EVALUATION_LOOP_FIX)
    reason = "DDP's forward pass broadcasts the buffers even in eval mode, so every rank must run it."
    # If every rank is validating, the cause may be data shards of different lengths, which is not this case.
    all_evaluate = all(state.progress.evaluating for state in desync.states)
    case = "rank0_validation" if desync.unshared_rank_conditions(evaluating[0]) or not all_evaluate else None
    return _blame(desync, evaluating[0], reason, case)


def _is_in_a_caller(condition: str, state: RankState) -> bool:
    """Return True if the condition guards a call of a helper function, whose own line is then not the one to change."""
    file, _, line = condition.rpartition(":")
    below = [frame for frame in state.stack if frame.file == file and line.isdecimal() and frame.line >= int(line)]
    return min(below, key=lambda frame: frame.line, default=state.frame) != state.frame


def _has_process_group(recording: Recording, ranks: list[int]) -> bool:
    """Return True if the job has called `new_group` for exactly these ranks."""
    calls = (arguments for node in recording.nodes for arguments in node.calls.arguments)
    return any(each.operation == "new_group" and each.shape == str(sorted(ranks)) for each in calls)


def _explain_rank_condition(recording: Recording, desync: Desync, uses_fsdp2: bool) -> RuleResult | None:
    """Explain a desync in which one call is guarded by a rank-dependent condition. Two such calls may be a pair."""
    callers = [state for state in desync.states if state.call]
    guarded = {conditions[0]: state for state in callers if (conditions := desync.unshared_rank_conditions(state))}
    if len(guarded) != 1:
        return None
    ((condition, state),) = guarded.items()
    # On some versions of torch, only the wait of a DTensor's collective can be seen, and not which collective it is.
    call = "a collective" if state.call == "wait" else state.call
    reason = f"A rank-dependent condition at {condition} guards the call to {call}. Every rank must call it."
    ranks = desync.ranks_in_state(state)
    if len(ranks) > 1 and state.call not in DDP_AND_FSDP_CALLS and _has_process_group(recording, ranks):
        reason = (
            f"A rank-dependent condition at {condition} guards the call to {call}. The callers, {format_ranks(ranks)}, "
            "have a process group of their own, but the call does not use it. "
            "Either the condition or the process group is wrong."
        )
        return desync.to_result(state.frame.location, reason, suspects=[], fix=_GROUP_FIX)
    may_gather = (state.call or "").startswith(("all_gather", "wait"))
    gathers_shards = uses_fsdp2 and may_gather and "state_dict(" in state.frame.source
    result = _blame(desync, state, reason, "fsdp_state_dict_on_rank0" if gathers_shards else "rank0_only_collective")
    return replace(result, location=condition) if _is_in_a_caller(condition, state) else result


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


def _loop_that_may_be_shorter(callers: RankSet, others: list[RankSet], desync: Desync) -> str | None:
    """Return a loop that the callers have just left, if the other ranks may only be finishing it before they follow."""
    previous = _last_shared_collective(desync)
    if not previous or callers.state.progress.exhausted:  # A DataLoader's counts have shown that its length is equal.
        return None
    flow = previous.site.surroundings
    left = [loop for loop in flow.loops if loop not in callers.state.surroundings.loops]
    may_differ = [loop for loop in left if flow.exits or loop not in flow.counted]
    return next((loop for loop in may_differ if all(loop in each.state.surroundings.loops for each in others)), None)


def _explain_branch(callers: RankSet, others: list[RankSet], desync: Desync) -> RuleResult:
    """Explain a call under a condition that the other ranks are not in."""
    state = callers.state
    branch = f"the branch at {desync.unshared_conditions(state)[-1]} that calls {state.call}"
    if not (loop := _loop_that_may_be_shorter(callers, others, desync)):
        return _blame(desync, state, f"Only {callers.name} took {branch}.")
    reason = (
        f"{callers.name.capitalize()} took {branch}, while the other ranks are in the loop at {loop}. The evidence "
        "does not show whether they skipped the branch, or their loop runs more times."
    )
    return desync.to_result(state.frame.location, reason)


def _explain_why_others_skip(callers: RankSet, desync: Desync, mismatch: Mismatch) -> RuleResult | None:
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
            return _blame(desync, state, f"Only {callers.name} called {state.call}, while handling {exception}.")
        return _explain_branch(callers, others, desync)
    if side is mismatch.extra_side:
        action = f"{callers.name.capitalize()} made an extra call to {state.call}"
        if _ranks_that_used_to_call(desync, state):
            action = f"Only {callers.name} called {state.call} here"
        return _blame(desync, state, f"{action}, so the later collectives are offset.")
    if _is_extra_iteration(callers, others):
        return _explain_extra_iteration(desync, callers, _LOOP_FIX)
    if not any(other.state.call for other in others):
        return _blame(desync, state, f"Only {callers.name} called this collective.")
    return None


def _explain(recording: Recording, desync: Desync) -> RuleResult | None:
    uses_fsdp2 = "fsdp" in model_kinds(recording)
    if desync.mismatch and desync.mismatch.is_in_new_group_calls:
        return desync.to_result(*_explain_new_group(desync.mismatch))
    if any(map(is_point_to_point, desync.states)) or desync.uneven_data:
        return None
    in_model = _explain_branch_in_model(desync, desync.mismatch) if uses_fsdp2 and desync.mismatch else None
    if result := in_model or _explain_evaluation(desync) or _explain_rank_condition(recording, desync, uses_fsdp2):
        return result
    for callers in desync.rank_sets[:8]:
        if desync.mismatch and (result := _explain_why_others_skip(callers, desync, desync.mismatch)):
            return result
    return None


def find(recording: Recording) -> Iterator[RuleResult]:
    """Yield the cause of a desync, or advice if the job succeeded although its calls to `new_group` differ."""
    if skip := report_skip(recording):
        yield skip
    elif desync := find_desync(recording):
        yield from filter(None, [_explain(recording, desync)])
    elif all(node.ending == "exit" and node.returncode == 0 for node in recording.nodes):
        for mismatch in blocking_mismatches(recording):
            if mismatch.is_in_new_group_calls:
                location, reason, case = _explain_new_group(mismatch)
                message = f"Collective mismatch at {mismatch.name}. It did not stop the job this time."
                evidence = [reason, *format_mismatch_table(mismatch)]
                yield RuleResult(message, location, evidence, case, is_advice=True, mismatch=mismatch)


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
