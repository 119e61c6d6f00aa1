"""At the first collective mismatch, some ranks are in a training step, and another rank is past the training loop.

To find out why it left, ddprepro counts the batches from its DataLoader, and reads your source for statements that can
exit the loop or skip the step. If several reasons are possible, the finding lists them all and names no case.
"""

from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import MismatchSide
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, RankSet, find_desync
from ddprepro.check.replicas.parallelism import model_kinds
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_in_training_step, is_past, is_point_to_point
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import OptimizerStepped
from ddprepro.text import join_with_limit

_MAX_COLLECTIVES_PER_STEP = 256
_EQUAL_BATCHES_FIX = (
    "Give every rank the same number of batches, as `DistributedSampler` does. Or all-reduce a flag in each step, and "
    "stop when any rank has no batch left. `model.join()` does not help, because it handles only DDP's collectives."
)


def _fix_for_uneven_data(desync: Desync, waiting: RankState, recording: Recording) -> str | None:
    """Return a fix without DDP's `join()` if the loop has collectives that it cannot handle, or else None."""
    side, loops = next(each.side for each in desync.rank_sets if each.state is waiting), waiting.surroundings.loops
    last = side.collective.number if side and side.collective else 0
    recent = side.history.between(last - _MAX_COLLECTIVES_PER_STEP, last) if side and loops else []
    in_loop = {waiting.call, *(each.name for each in recent if loops[-1] in each.site.surroundings.loops)}
    is_sharded = not {"fsdp", "fsdp1", "deepspeed"}.isdisjoint(model_kinds(recording))
    return _EQUAL_BATCHES_FIX if is_sharded or in_loop - {"backward", "DDP.forward", None} else None


def _fetches_several_at_once(side: MismatchSide) -> bool:
    """Return True if the rank has fetched ahead, and then run two backward passes with no batch between them."""
    recent = side.history.between(side.history.count - _MAX_COLLECTIVES_PER_STEP, side.history.count)
    passes = {
        (each.counters.backwards, each.counters.batches)
        for each in recent
        if each.site.via == "backward" and not each.counters.exhausted
    }
    return bool(side.counters.dropped_batches) and len({batches for _, batches in passes}) < len(passes)


def _has_left_loop(state: RankState, waiting: RankState, recording: Recording) -> bool:
    """Return True if this rank has left the training loop that the waiting rank is still in.

    It has not if it is before the loop, or inside it, or under a condition that the waiting rank is outside of.
    """
    flow, waiting_flow = state.surroundings, waiting.surroundings
    if recording.is_attached:
        has_trained = is_past(state, waiting)
    else:
        has_trained = any(logged.pid == state.pid for logged in recording.logged_events(OptimizerStepped))
    is_outside = bool(waiting_flow.loops) and waiting_flow.loops[-1] not in flow.loops
    return has_trained and is_outside and set(flow.conditions) <= {*waiting_flow.conditions, *flow.two_sided}


def _explain(finished: RankSet, waiting: RankState, desync: Desync, recording: Recording) -> RuleResult:
    """Work out why the finished ranks left the loop. A case is named only if the evidence points to one reason."""
    flow = waiting.surroundings
    ours, theirs = finished.state.progress, waiting.progress
    summary = f"{finished.name.capitalize()} left the training loop first."
    has_fixed_length = set(flow.loops) <= set(flow.counted)
    may_lack_data = ours.batches is None and not has_fixed_length
    # If the rank read from a DataLoader, its counters show that it skipped no more batches than the other ranks.
    # They cannot show that if it fetches several batches at once.
    is_counted = bool(finished.side and ours.batches and not _fetches_several_at_once(finished.side))
    may_skip = bool(flow.skips) and not is_counted
    candidates = {
        "had less data": may_lack_data,
        f"stopped at {join_with_limit(flow.exits)}": bool(flow.exits),
        f"skipped a step at {join_with_limit(flow.skips)}": may_skip,
        f"started the loop at {join_with_limit(flow.resumable)} from a later index": bool(flow.resumable),
    }
    causes = [cause for cause, is_possible in candidates.items() if is_possible]
    if flow.rank_exits and not may_skip:
        reason = f"{summary} A rank-dependent condition guards the loop's exit at {join_with_limit(flow.rank_exits)}."
        # Such an exit is a bug whenever it is taken. But another exit may have been taken this time.
        if other_exits := [location for location in flow.exits if location not in flow.rank_exits]:
            doubt = f"The evidence does not show whether it left there, or at {join_with_limit(other_exits)}."
            return desync.to_result(flow.rank_exits[0], f"{reason} {doubt}")
        if may_lack_data:
            reason += " It may also have had less data, because no DataLoader counted its batches."
        return desync.to_result(flow.rank_exits[0], reason, "early_stop_one_rank")
    peer_is_further = theirs.exhausted or (theirs.batches or 0) > (ours.batches or 0)
    peer_is_in_later_epoch = bool(finished.side and ours.exhausted and theirs.whole_pass == ours.whole_pass)
    if len(causes) == 1 and flow.exits and (peer_is_further or peer_is_in_later_epoch or has_fixed_length):
        reason = f"A lack of data was not the cause. The loop can exit early at {join_with_limit(flow.exits)}."
        return desync.to_result(flow.exits[0], f"{summary} {reason}", "early_stop_one_rank")
    # A rank that has left several nested loops may instead have run fewer iterations of an outer one.
    loops_left = set(flow.loops) - set(finished.state.surroundings.loops) - set(flow.counted)
    if len(causes) == 1 and may_lack_data and len(loops_left) == 1:
        reason = f"{summary} The loop ends only when its data runs out."
        return desync.to_result(
            waiting.frame.location, reason, "uneven_inputs", fix=_fix_for_uneven_data(desync, waiting, recording)
        )
    if outer_loops := [loop for loop in flow.loops[:-1] if loop in loops_left]:
        causes.append(f"run fewer iterations of the loop at {join_with_limit(outer_loops)}")
    guesses = ", or ".join([*causes, "gone out of sync with the other ranks earlier"])
    return desync.to_result(waiting.frame.location, f"{summary} It may have {guesses}.")


def find(recording: Recording) -> Iterator[RuleResult]:
    desync = find_desync(recording)
    if not desync or any(map(is_point_to_point, desync.states)):
        return
    if desync.uneven_data:
        shorter, longer = desync.uneven_data
        count = shorter.state.progress.batches or 0
        reason = f"{shorter.name.capitalize()} ran out of data after {count} {'batch' if count == 1 else 'batches'}."
        fix = _fix_for_uneven_data(desync, longer.state, recording)
        yield desync.to_result(
            longer.state.frame.location, reason, "uneven_inputs", desync.outlying_ranks or shorter.ranks, fix
        )
        return
    waiting = list(filter(is_in_training_step, desync.states))
    finished = [rank_set for rank_set in desync.rank_sets if not is_in_training_step(rank_set.state)]
    if waiting and finished and _has_left_loop(finished[0].state, waiting[0], recording):
        yield replace(
            _explain(finished[0], waiting[0], desync, recording),
            suspect_ranks=desync.outlying_ranks or finished[0].ranks,
        )


RULE = Rule(
    kind="hang",
    title="A rank left the training loop before the other ranks",
    fix="""\
Every rank must take the same number of steps. Give each rank the same number of batches, and make all ranks agree on
any decision to skip a step or to stop.""",
    checks="collective mismatches",
    needs=required_evidence.COLLECTIVES,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ"),
    cases=("uneven_inputs", "early_stop_one_rank"),
    example="""\
loop_left_early at train.py:11
  Collective mismatch at collective 9. ddprepro killed the job.
  rank 0 in barrier at train.py:15: dist.barrier()
  rank 1 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  Rank 0 ran out of data after 3 batches.
  |   #  rank 0                         rank 1
  ...
  |   8  all_reduce float32[5] line 11  all_reduce float32[5] line 11
  | > 9  barrier line 15 (unfinished)   all_reduce float32[5] line 11 (unfinished)
  Case: uneven_inputs
  Fix: ...""",
)
