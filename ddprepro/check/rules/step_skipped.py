from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import parting_at
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, WaitingRanks, find_desync, has_passed, is_in_a_step
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import ControlFlow, RankState
from ddprepro.evidence.recording import Recording
from ddprepro.text import some_of

# The counts in a rank's tally that show a missing reduction, the most telling first.
_MISSES = {
    "raised": "caught an exception from a forward or a backward pass, and went on",
    "cut_off": "ran a backward pass that did not reach DDP's parameters: its loss is cut off from the model",
    "unsynchronised": "ran a backward pass under no_sync() that the others synchronised",
    "dropped_forwards": "ran a forward pass with no backward after it",
    "dropped_batches": "took a batch, and ran no backward pass on it",
}


def _backward(stayer: WaitingRanks) -> RankState | None:
    """The stayer's latest, which shows the ways round it."""
    if stayer.wait.call == "backward":
        return stayer.wait
    side = stayer.side
    calls = side.history.calls(side.call.number - 64, side.call.number) if side and side.call else []
    site = next((call.site for call in reversed(calls) if call.site.via == "backward"), None)
    return RankState(stayer.wait.rank, "backward", site.frame, 0.0, surroundings=site.surroundings) if site else None


def _first_miss(found: Desync, skipper: WaitingRanks, stayer: WaitingRanks, miss: str) -> list[str]:
    """Equal calls of different batches meet, so the ranks may have parted long before they stick."""
    assert found.parting and skipper.side and stayer.side
    ours, theirs, number = skipper.side.history, stayer.side.history, found.parting.number
    while (mine := ours.call(number - 1)) and (other := theirs.call(number - 1)):
        if getattr(mine.tally, miss) <= getattr(other.tally, miss):
            break
        number -= 1
    first = parting_at(number, [ours, theirs]).sides
    steps = {side.history.rank: side.tally.steps for side in first}[ours.rank]
    is_kept = number == 1 or bool(ours.call(number - 1) and theirs.call(number - 1))
    since = f", and from call {number} on, its calls met those of another batch" * (number < found.parting.number)
    return [f"that was {'after' if is_kept else 'no later than'} its step {steps}{since}"]


def _place(ways: ControlFlow, backward: RankState, miss: str) -> tuple[str, str]:
    """The line to look at, and the words for it."""
    skips = (miss == "raised" and ways.handlers) or ways.skips
    if miss in ("cut_off", "unsynchronised") or not skips:
        return backward.frame.location, ""
    where = f"; the backward can be passed over at {some_of(skips)}"
    return (skips[0] if len(skips) == 1 else backward.frame.location), where


def _counted(found: Desync, skipper: WaitingRanks, stayer: WaitingRanks) -> RuleResult | None:
    miss = next((name for name in _MISSES if getattr(skipper.tally, name) > getattr(stayer.tally, name)), None)
    backward = _backward(stayer)
    is_behind = is_in_a_step(stayer.wait) or skipper.tally.dropped_batches > stayer.tally.dropped_batches
    if not (miss and backward and is_behind):
        return None
    if miss == "dropped_forwards" and not backward.surroundings.skips and not skipper.tally.dropped_batches:
        return None  # it may have been evaluating, with gradients on
    location, where = _place(backward.surroundings, backward, miss)
    case = "skipped_batch" if miss.startswith("dropped") else None
    return found.fault(
        location,
        "; ".join([f"{skipper.name} {_MISSES[miss]}{where}", *_first_miss(found, skipper, stayer, miss)]),
        case,
    )


def _from_the_source(found: Desync, skipper: WaitingRanks, stayer: WaitingRanks) -> RuleResult | None:
    """For a rank that has only just passed the backward, or that has no DataLoader to count its batches."""
    here, there = skipper.wait.surroundings, stayer.wait.surroundings
    if stayer.wait.call != "backward" or not there.skips or found.own_conditions(skipper.wait):
        return None
    is_in_the_step = bool(there.loops) and there.loops[-1] in here.loops
    if is_in_the_step:
        has_skipped = has_passed(skipper.wait, stayer.wait) or skipper.wait.call == "DDP.forward"
    else:
        is_after = has_passed(skipper.wait, stayer.wait) or (found.parting and not skipper.wait.call)
        has_skipped = bool(is_after and set(there.loops) <= set(there.counted) and not there.exits)
    if not has_skipped:
        return None
    location, where = _place(there, stayer.wait, "")
    return found.fault(location, f"{skipper.name} went on without this backward pass{where}", "skipped_batch")


def find(recording: Recording) -> Iterator[RuleResult]:
    found = find_desync(recording)
    if not found or found.unseen or (found.parting and found.parting.is_of_new_groups):
        return
    parties = found.parties[:7] + found.parties[7:][-1:]
    pairs = [(one, other) for one in parties for other in parties if one is not other]
    pairs = [(one, other) for one, other in pairs if not found.own_rank_tests(one.wait)]
    faults = [_counted(found, *pair) for pair in pairs if found.parting]
    faults += [_from_the_source(found, *pair) for pair in pairs if not found.short_of_data]
    yield from list(filter(None, faults))[:1]


RULE = Rule(
    id="step_skipped",
    kind="hang",
    title="A rank went on without a gradient reduction that the others made",
    explanation="""\
Where the ranks part, one has fewer reductions behind it. Its counts say why: a batch or a forward pass that no backward
followed, an exception that was caught, a loss that is cut off from the model, or `no_sync()` on one rank alone. Its
later steps meet the others' earlier ones, so the job sticks only at the end of the epoch, or of the run.

The line is the `continue`, the `if` or the `except` by which the backward can be passed over. Where there are several,
it is the backward's, and all are listed.""",
    fix="""\
Every rank must reduce the gradients in the same steps. Share the decision to skip, or go on with a loss that depends on
the model and is zero, such as `output.sum() * 0`.""",
    checks="collective calls",
    needs=required_evidence.CALLS,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ", "loop_left_early", "collective_skipped"),
    cases=("skipped_batch",),
    example="""\
step_skipped at train.py:15
  the ranks part at call 9, and the job was ended
  rank 0 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  rank 1 in all_gather_object at train.py:17: dist.all_gather_object([None, None], rank)
  rank 1 took a batch, and ran no backward pass on it; the backward can be passed over at
  train.py:15; that was after its step 2, and from call 8 on, its calls met those of another batch
  | call  rank 0                                      rank 1
  ...
  |    8  all_reduce float32[5] line 11               all_reduce float32[5] line 11
  |  > 9  all_reduce float32[5] line 11 (unfinished)  all_gather int64[1] line 17 (unfinished)
  Case: skipped_batch
  Fix: Share the decision with an `all_reduce`, so that every rank skips or none does. ...""",
    find=find,
)
