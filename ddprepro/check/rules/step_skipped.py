"""At the first collective mismatch, one rank has run fewer gradient reductions than the others.

Its counters show why: it fetched a batch or ran a forward pass with no backward pass after it, it caught an exception,
its loss was detached from the model, or only this rank used `no_sync()`. Its later reductions are then matched with
earlier ones of the other ranks, so the job hangs only at the end of the epoch, or of the run.

The finding points to the `continue`, `if` or `except` that can skip the backward pass. If there are several, it points
to the backward pass and lists them all.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import SKIP_COUNTERS, MismatchSide, mismatch_at
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, RankSet, find_desync
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_in_training_step, is_past
from ddprepro.evidence.recording import Recording
from ddprepro.text import join_with_limit


def _latest_backward(state: RankState, side: MismatchSide) -> RankState | None:
    """Return the waiting rank's state at its latest backward pass, whose control flow shows how that can be skipped."""
    if state.call == "backward":
        return state
    recent = side.history.between(side.collective.number - 64, side.collective.number) if side.collective else []
    site = next((collective.site for collective in reversed(recent) if collective.site.via == "backward"), None)
    return RankState(state.rank, "backward", site.frame, 0.0, surroundings=site.surroundings) if site else None


def _describe_skip_time(mismatch_number: int, skipping: MismatchSide, waiting: MismatchSide, counter: str) -> str:
    """Say at which step the rank fell behind.

    Collectives from different batches still match each other, so the skip may be long before the mismatch.
    """
    number = mismatch_number
    while (ours := skipping.history.get(number - 1)) and (theirs := waiting.history.get(number - 1)):
        if getattr(ours.counters, counter) <= getattr(theirs.counters, counter):
            break
        number -= 1
    step = mismatch_at(number, [skipping.history]).sides[0].counters.steps
    is_exact = number == 1 or (skipping.history.get(number - 1) and waiting.history.get(number - 1))
    text = f"This happened {'after' if is_exact else 'no later than'} step {step}."
    if number < mismatch_number:
        text += f" From collective {number} on, the ranks' collectives belong to different batches."
    return text


def _locate_skip(backward: RankState, counter: str = "") -> tuple[str, str]:
    """Return the line to look at, and a sentence that lists the lines that can skip the backward pass, if any can."""
    flow = backward.surroundings
    skips = flow.handlers if counter == "raised" and flow.handlers else flow.skips
    if counter in ("without_allreduce", "under_no_sync") or not skips:
        return backward.frame.location, ""
    location = skips[0] if len(skips) == 1 else backward.frame.location
    return location, f" The code at {join_with_limit(skips)} can skip the backward pass."


def _explain_from_counters(desync: Desync, skipping: RankSet, waiting: RankSet) -> RuleResult | None:
    """Explain a desync in which the step counters show that one rank skipped more than the other."""
    if not (desync.mismatch and skipping.side and waiting.side):
        return None
    ours, theirs = skipping.side.counters, waiting.side.counters
    counter = next((name for name in SKIP_COUNTERS if getattr(ours, name) > getattr(theirs, name)), None)
    backward = _latest_backward(waiting.state, waiting.side)
    peer_is_behind = is_in_training_step(waiting.state) or ours.dropped_batches > theirs.dropped_batches
    if not (counter and backward and peer_is_behind):
        return None
    if counter == "dropped_forwards" and not backward.surroundings.skips and not ours.dropped_batches:
        return None  # The rank may have been evaluating with gradients enabled.
    location, where = _locate_skip(backward, counter)
    when = _describe_skip_time(desync.mismatch.number, skipping.side, waiting.side, counter)
    reason = f"{skipping.name.capitalize()} {SKIP_COUNTERS[counter]} {when}{where}"
    case = "skipped_batch" if counter.startswith("dropped") else None
    return desync.to_result(location, reason, case, skipping.ranks)


def _explain_from_source(desync: Desync, skipping: RankSet, waiting: RankSet) -> RuleResult | None:
    """Explain a skip that no counter shows, because it has only just happened or the rank uses no DataLoader."""
    state, flow = skipping.state, waiting.state.surroundings
    if waiting.state.call != "backward" or not flow.skips or desync.unshared_conditions(state):
        return None
    if flow.loops and flow.loops[-1] in state.surroundings.loops:
        has_skipped = is_past(state, waiting.state) or state.call == "DDP.forward"
    else:
        is_after_loop = is_past(state, waiting.state) or (desync.mismatch and not state.call)
        has_skipped = bool(is_after_loop and set(flow.loops) <= set(flow.counted) and not flow.exits)
    if not has_skipped:
        return None
    location, where = _locate_skip(waiting.state)
    reason = f"{skipping.name.capitalize()} skipped a backward pass.{where}"
    return desync.to_result(location, reason, "skipped_batch", skipping.ranks)


def find(recording: Recording) -> Iterator[RuleResult]:
    desync = find_desync(recording)
    if not desync or desync.unlocated_ranks or (desync.mismatch and desync.mismatch.is_in_new_group_calls):
        return
    rank_sets = desync.rank_sets[:7] + desync.rank_sets[7:][-1:]  # at most 8, including the last
    suspects = [rank_set for rank_set in rank_sets if not desync.unshared_rank_conditions(rank_set.state)]
    pairs = [(skipping, waiting) for skipping in suspects for waiting in rank_sets if skipping is not waiting]
    results = [_explain_from_counters(desync, *pair) for pair in pairs]
    results += [_explain_from_source(desync, *pair) for pair in pairs if not desync.uneven_data]
    yield from list(filter(None, results))[:1]


RULE = Rule(
    kind="hang",
    title="A rank skipped a gradient reduction that the other ranks ran",
    fix="""\
Every rank must reduce its gradients in the same steps. Make all ranks agree on the decision to skip, or run the step
with a loss that is zero but depends on the model, such as `output.sum() * 0`.""",
    checks="collective mismatches",
    needs=required_evidence.COLLECTIVES,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ", "loop_left_early", "collective_skipped"),
    cases=("skipped_batch",),
    example="""\
step_skipped at train.py:15
  Collective mismatch at collective 9. ddprepro killed the job.
  rank 0 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  rank 1 in all_gather_object at train.py:17: dist.all_gather_object([None, None], rank)
  Rank 1 fetched a batch, but ran no backward pass on it. This happened after step 2. From
  collective 8 on, the ranks' collectives belong to different batches. The code at train.py:15 can
  skip the backward pass.
  |   #  rank 0                                      rank 1
  ...
  |   8  all_reduce float32[5] line 11               all_reduce float32[5] line 11
  | > 9  all_reduce float32[5] line 11 (unfinished)  all_gather int64[1] line 17 (unfinished)
  Case: skipped_batch
  Fix: ...""",
)
