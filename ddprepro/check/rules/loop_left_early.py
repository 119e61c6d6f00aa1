from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.desync import (
    GENERIC_HANG_RULES,
    Desync,
    WaitingRanks,
    find_desync,
    has_passed,
    is_in_a_step,
    is_point_to_point,
)
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import OptimizerStepped
from ddprepro.text import some_of


def _is_past_the_loop(leaver: WaitingRanks, stayer: RankState, recording: Recording) -> bool:
    """And not before it, or inside it, or in a call that the other had a way round."""
    here, there = leaver.wait.surroundings, stayer.surroundings
    if recording.is_attached:
        has_trained = has_passed(leaver.wait, stayer)
    else:
        has_trained = any(seen.pid == leaver.wait.pid for seen in recording.seen(OptimizerStepped))
    is_outside = bool(there.loops) and there.loops[-1] not in here.loops
    return has_trained and is_outside and set(here.conditions) <= set(there.conditions)


def _why(leaver: WaitingRanks, stayer: RankState, found: Desync) -> RuleResult:
    ways, left = stayer.surroundings, f"{leaver.name} left the training loop first"
    ours, theirs = leaver.wait.progress, stayer.progress
    may_lack_data = ours.batches is None and not set(ways.loops) <= set(ways.counted)
    # A rank that drew on a DataLoader is known to have dropped no more of its batches than the others.
    may_skip = bool(ways.skips) and not (leaver.side and ours.batches)
    possible = {
        "had less data": may_lack_data,
        f"stopped at {some_of(ways.exits)}": bool(ways.exits),
        f"skipped a step at {some_of(ways.skips)}": may_skip,
        f"began further on at {some_of(ways.resumable)}": bool(ways.resumable),
    }
    reasons = [reason for reason, is_possible in possible.items() if is_possible]
    if ways.rank_exits and not may_skip:
        why = f"{left}; the way out at {some_of(ways.rank_exits)} depends on the rank"
        return found.fault(ways.rank_exits[0], why, "early_stop_one_rank")
    has_gone_further = theirs.exhausted or (theirs.batches or 0) > (ours.batches or 0)
    is_in_a_later_pass = bool(leaver.side and ours.exhausted and theirs.whole_pass == ours.whole_pass)
    is_counted = set(ways.loops) <= set(ways.counted)
    if len(reasons) == 1 and ways.exits and (has_gone_further or is_in_a_later_pass or is_counted):
        why = f"{left}, and not for want of data; it can be left at {some_of(ways.exits)}"
        return found.fault(ways.exits[0], why, "early_stop_one_rank")
    # One that has left several loops may have made fewer rounds of an outer one.
    left_loops = set(ways.loops) - set(leaver.wait.surroundings.loops) - set(ways.counted)
    if len(reasons) == 1 and may_lack_data and len(left_loops) == 1:
        return found.fault(stayer.frame.location, f"{left}, and it can be left only for want of data", "uneven_inputs")
    guesses = ", or ".join([*reasons, "is out of step with the others"])
    return found.fault(stayer.frame.location, f"{left}: it {guesses}")


def find(recording: Recording) -> Iterator[RuleResult]:
    found = find_desync(recording)
    if not found or any(map(is_point_to_point, found.waits)):
        return
    if short := found.short_of_data:
        leaver, stayer = short
        why = f"{leaver.name} ran out of data after {leaver.wait.progress.batches} batches"
        yield found.fault(stayer.wait.frame.location, why, "uneven_inputs")
        return
    stayers = list(filter(is_in_a_step, found.waits))
    leavers = [party for party in found.parties if not is_in_a_step(party.wait)]
    if stayers and leavers and _is_past_the_loop(leavers[0], stayers[0], recording):
        yield _why(leavers[0], stayers[0], found)


RULE = Rule(
    id="loop_left_early",
    kind="hang",
    title="A rank left the training loop before the others",
    explanation="""\
Where the ranks part, some are in a training step and another has gone past the loop. Why it left is read from its
DataLoader's count of batches, and from the ways out of the loop, and round the step, in your source. Where several
are open, all are listed and no case is named.""",
    fix="""\
Every rank must take the same number of steps: give each as many batches, and share any decision to skip or to stop.""",
    checks="collective calls",
    needs=required_evidence.CALLS,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ"),
    cases=("uneven_inputs", "early_stop_one_rank"),
    example="""\
loop_left_early at train.py:11
  the ranks part at call 9, and the job was ended
  rank 0 in barrier at train.py:15: dist.barrier()
  rank 1 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  rank 0 ran out of data after 3 batches
  | call  rank 0                         rank 1
  ...
  |    8  all_reduce float32[5] line 11  all_reduce float32[5] line 11
  |  > 9  barrier line 15 (unfinished)   all_reduce float32[5] line 11 (unfinished)
  Case: uneven_inputs
  Fix: Train inside `model.join()`. ...""",
    find=find,
)
