"""At the first collective mismatch, one rank has run fewer gradient reductions than the others.

Its counters show why: it fetched a batch or ran a forward pass with no backward pass after it, it caught an exception,
or only this rank used `no_sync()`. Its later reductions are then matched with earlier ones of the other ranks, so the
job may hang only at the end of the epoch, or of the run. Batches that a rank has only fetched ahead are not skipped.

If the rank ran the backward pass, the autograd graph shows why DDP did not finish the reduction: some parameters were
unused, the loss was detached from all of them, or the forward pass did not go through the DDP wrapper.

The finding points to the `continue`, `if` or `except` that can skip the backward pass. If there are several, it points
to the backward pass and lists them all.
"""

from collections.abc import Iterator
from itertools import permutations

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import MismatchSide, mismatch_at
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, RankSet, find_desync
from ddprepro.check.hangs.skipped_work import skip_counters
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_in_training_step, is_past
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import BackwardReach
from ddprepro.text import join_with_limit

_WHAT_HAPPENED = {  # for each of the SKIP_COUNTERS
    "raised": "caught an exception from a forward or backward pass, and continued.",
    "without_allreduce": (
        "ran a backward pass in which DDP reduced no gradient. The evidence does not show whether the loss was "
        "detached, some parameters were unused, or the forward pass did not go through the DDP wrapper."
    ),
    "under_no_sync": "ran a backward pass under no_sync(), while the other ranks synchronised their gradients.",
    "dropped_forwards": "ran a forward pass with no backward pass after it.",
    "dropped_batches": "fetched a batch, but ran no backward pass on it.",
}
_FIXES = {
    "raised": "Make all ranks agree on the decision to skip the step, or let the exception stop the job.",
    "without_allreduce": (
        "Call the DDP wrapper in each step, with a loss that depends on its output. If some parameters can be unused, "
        "pass `find_unused_parameters=True`."
    ),
    "under_no_sync": "Use `no_sync()` for the same micro-batches on every rank.",
}
_DETACHED_FIX = "Use a loss that depends on the model in every step. If it must be zero, use `output.sum() * 0`."
_SKIP_OR_BRANCH_FIX = "Make all ranks agree on any decision to skip a batch, and on the value of that condition."
_BYPASS_FIX = "Call the DDP wrapper, and not `model.module`, before each backward pass."
_STATIC_GRAPH_FIX = (
    "Replace `static_graph=True`, which needs the same graph in each step, with `find_unused_parameters=True`."
)


def _latest_backward(state: RankState, side: MismatchSide) -> RankState | None:
    """Return the waiting rank's state at its latest backward pass, whose control flow shows how that can be skipped."""
    if state.call == "backward":
        return state
    recent = side.history.between(side.collective.number - 64, side.collective.number) if side.collective else []
    site = next((collective.site for collective in reversed(recent) if collective.site.via == "backward"), None)
    return RankState(state.rank, "backward", site.frame, 0.0, surroundings=site.surroundings) if site else None


def _first_after_skip(mismatch_number: int, skipping: MismatchSide, waiting: MismatchSide, counter: str) -> int:
    """Return the number of the first collective after the rank fell behind.

    Collectives from different batches still match each other, so the skip may be long before the mismatch.
    """
    number = mismatch_number
    while (ours := skipping.history.get(number - 1)) and (theirs := waiting.history.get(number - 1)):
        if getattr(ours.counters, counter) <= getattr(theirs.counters, counter):
            break
        number -= 1
    return number


def _describe_skip_time(
    number: int, mismatch_number: int, skipping: MismatchSide, waiting: MismatchSide, counter: str
) -> str:
    """Say at which step the rank fell behind, given the number of the first collective after that."""
    step = mismatch_at(number, [skipping.history]).sides[0].counters.steps
    is_exact = number == 1 or (skipping.history.get(number - 1) and waiting.history.get(number - 1))
    text = f"This happened {'after' if is_exact else 'no later than'} step {step}."
    if is_exact and step and counter in ("without_allreduce", "under_no_sync"):  # A step may have followed that pass.
        text = f"This happened in step {step}, or just after it."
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


def _reach_of(recording: Recording, side: MismatchSide, backward: int) -> list[BackwardReach]:
    """Return what one of the side's backward passes reached of each DDP, if that was recorded."""
    logged = [each for each in recording.logged_events(BackwardReach) if each.pid == side.history.log.pid]
    return [each.event for each in logged if (each.event.rank, each.event.backward) == (side.history.rank, backward)]


def _explain_unused_parameters(
    recording: Recording, desync: Desync, skipping: RankSet, waiting: RankSet
) -> RuleResult | None:
    """Explain a desync in which one rank's latest backward pass left DDP waiting for some of its parameters."""
    if not (skipping.side and waiting.side) or waiting.state.call != "backward":
        return None
    backward = skipping.side.counters.backwards
    for reach in _reach_of(recording, skipping.side, backward):
        is_allowed = reach.searched or (reach.is_static and backward != waiting.side.counters.backwards)
        if reach.follows_forward and reach.reached and reach.missed and not is_allowed:
            names = join_with_limit(reach.names, 20, reach.missed)
            reason = (
                f"{skipping.name.capitalize()} ran a backward pass in which some parameters got no gradient: "
                f"{names}. DDP waits for them, so it did not finish the gradient reduction."
            )
            case, fix = (None, _STATIC_GRAPH_FIX) if reach.is_static else ("unused_parameters", None)
            return desync.to_result(waiting.state.frame.location, reason, case, skipping.ranks, fix)
    return None


def _explain_unreduced_backward(recording: Recording, side: MismatchSide, number: int) -> tuple[str, str]:
    """Return what happened in the backward pass without a reduction that came before this collective, and the fix."""
    before, after = side.history.get(number - 1), mismatch_at(number, [side.history]).sides[0]
    passes = range(before.counters.backwards + 1, after.counters.backwards + 1) if before else range(0)
    for reaches in (_reach_of(recording, side, backward) for backward in passes[:64]):
        if reaches and not any(reach.reached for reach in reaches):
            what = "ran a backward pass that did not reach DDP's parameters. The loss is detached from them."
            return what, _DETACHED_FIX
        if reaches and not any(reach.follows_forward for reach in reaches):
            return "ran a backward pass with no forward pass through the DDP wrapper before it.", _BYPASS_FIX
    return _WHAT_HAPPENED["without_allreduce"], _FIXES["without_allreduce"]


def _explain_from_counters(
    recording: Recording, desync: Desync, skipping: RankSet, waiting: RankSet
) -> RuleResult | None:
    """Explain a desync in which the step counters show that one rank skipped more than the other."""
    if not (desync.mismatch and skipping.side and waiting.side):
        return None
    counters = skip_counters(skipping.side, waiting.side, desync.mismatch.number)
    backward = _latest_backward(waiting.state, waiting.side)
    if not (counters and backward and (is_in_training_step(waiting.state) or "dropped_batches" in counters)):
        return None
    counter = counters[0]
    if counter == "dropped_forwards" and not backward.surroundings.skips and "dropped_batches" not in counters:
        return None  # The rank may have been evaluating with gradients enabled.
    if counter == "dropped_batches" and desync.uneven_data and desync.uneven_data[0] is waiting:
        return None  # The rank has fetched more because it has more data.
    number = _first_after_skip(desync.mismatch.number, skipping.side, waiting.side, counter)
    what, fix = _WHAT_HAPPENED[counter], _FIXES.get(counter)
    if counter == "without_allreduce":
        what, fix = _explain_unreduced_backward(recording, skipping.side, number)
    location, where = _locate_skip(backward, counter)
    when = _describe_skip_time(number, desync.mismatch.number, skipping.side, waiting.side, counter)
    outside_step = [each.state for each in (skipping, waiting) if not is_in_training_step(each.state)]
    branches = [branch for state in outside_step for branch in desync.unshared_conditions(state)[-1:]]
    if counter == "dropped_batches" and not backward.surroundings.skips and branches:
        reason = (
            f"{skipping.name.capitalize()} {what} {when} That is harmless if it took another batch instead. The "
            f"evidence does not show whether this caused the mismatch, or the condition at {branches[0]} did."
        )
        return desync.to_result(branches[0], reason, suspects=[], fix=_SKIP_OR_BRANCH_FIX)
    case = "skipped_batch" if counter.startswith("dropped") else None
    return desync.to_result(location, f"{skipping.name.capitalize()} {what} {when}{where}", case, skipping.ranks, fix)


def _explain_from_source(desync: Desync, skipping: RankSet, waiting: RankSet) -> RuleResult | None:
    """Explain a skip that no counter shows, because it has only just happened or the rank uses no DataLoader."""
    state, flow = skipping.state, waiting.state.surroundings
    if waiting.state.call != "backward" or not flow.skips or desync.unshared_conditions(state):
        return None
    if flow.loops and flow.loops[-1] in state.surroundings.loops:
        # A rank that is still at an earlier batch, or whose call those lines would skip too, has made an extra call.
        is_at_earlier_batch = bool(
            skipping.side and waiting.side and skipping.side.counters.batches < waiting.side.counters.batches
        )
        skips_only_backward = not set(flow.skips) <= set(state.surroundings.skips)
        has_gone_past = is_past(state, waiting.state) and skips_only_backward and not is_at_earlier_batch
        has_skipped = has_gone_past or state.call == "DDP.forward"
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
    pairs = list(permutations(rank_sets, 2))
    results = [_explain_unused_parameters(recording, desync, *pair) for pair in pairs]
    pairs = [(skipping, waiting) for skipping, waiting in pairs if not desync.unshared_rank_conditions(skipping.state)]
    results += [_explain_from_counters(recording, desync, *pair) for pair in pairs]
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
    supersedes=(
        *GENERIC_HANG_RULES,
        "collectives_differ",
        "loop_left_early",
        "collective_skipped",
        "dict_keys_differ",
        "state_differs_before_step",
    ),
    cases=("skipped_batch", "unused_parameters"),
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
