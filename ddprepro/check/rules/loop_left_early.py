from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.rule import Fault, Rule
from ddprepro.check.stuck import deadlock_fault, had_less_data, is_in_a_step, is_point_to_point
from ddprepro.evidence.model import Wait
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Stepped
from ddprepro.text import some_of


def _is_past_the_loop(leaver: Wait, stayer: Wait, recording: Recording) -> bool:
    """And not before it, or inside it, or in a call that the other had a way round."""
    here, there = leaver.surroundings, stayer.surroundings
    has_trained = any(seen.pid == leaver.pid for seen in recording.seen(Stepped))
    is_outside = bool(there.loops) and there.loops[-1] not in here.loops
    return has_trained and is_outside and set(here.conditions) <= set(there.conditions)


def _why(leaver: Wait, stayer: Wait, recording: Recording) -> Fault:
    ways, left = stayer.surroundings, f"rank {leaver.rank} left the training loop first"
    has_no_loader = leaver.progress.batches is None
    possible = {
        "had less data": has_no_loader,
        f"stopped at {some_of(ways.exits)}": bool(ways.exits),
        f"skipped a step at {some_of(ways.skips)}": bool(ways.skips),
        f"began further on at {some_of(ways.resumable)}": bool(ways.resumable),
    }
    reasons = [reason for reason, is_possible in possible.items() if is_possible]
    if ways.rank_exits and not ways.skips:
        why = f"{left}; the way out at {some_of(ways.rank_exits)} depends on the rank"
        return deadlock_fault(recording, ways.rank_exits[0], why, "early_stop_one_rank")
    has_gone_further = stayer.progress.exhausted or (stayer.progress.batches or 0) > (leaver.progress.batches or 0)
    if len(reasons) == 1 and ways.exits and has_gone_further:
        why = f"{left}, and not for want of data; it can be left at {some_of(ways.exits)}"
        return deadlock_fault(recording, ways.exits[0], why, "early_stop_one_rank")
    # One that has left several loops may have made fewer rounds of an outer one.
    if len(reasons) == 1 and has_no_loader and len(set(ways.loops) - set(leaver.surroundings.loops)) == 1:
        why = f"{left}, and it can be left only for want of data"
        return deadlock_fault(recording, stayer.frame.location, why, "uneven_inputs")
    guesses = ", or ".join([*reasons, "is out of step with the others"])
    return deadlock_fault(recording, stayer.frame.location, f"{left}: it {guesses}")


def find(recording: Recording) -> Iterator[Fault]:
    stayers = list(filter(is_in_a_step, recording.deadlock))
    leavers = [wait for wait in recording.deadlock if wait not in stayers]
    if not stayers or not leavers or any(map(is_point_to_point, leavers)):
        return
    leaver, stayer = leavers[0], stayers[0]
    if had_less_data(leaver, stayer):
        why = f"rank {leaver.rank} ran out of data after {leaver.progress.batches} batches"
        yield deadlock_fault(recording, stayer.frame.location, why, "uneven_inputs")
    elif _is_past_the_loop(leaver, stayer, recording):
        yield _why(leaver, stayer, recording)


RULE = Rule(
    id="loop_left_early",
    kind="hang",
    title="A rank left the training loop before the others",
    explanation="""\
In a deadlock, some ranks are in a training step and another has gone past the loop. Why it left is read from its
DataLoader's count of batches, and from the ways out of the loop, and round the step, in your source. Where several
are open, all are listed and no case is named.""",
    fix="""\
Every rank must take the same number of steps: give each as many batches, and share any decision to skip or to stop.""",
    checks="deadlock",
    needs=needs.PROOF,
    supersedes=("deadlock",),
    cases=("uneven_inputs", "early_stop_one_rank"),
    sample="""\
loop_left_early at train.py:11
  every rank waits for another, so the job was ended
  rank 0 in barrier at train.py:15: dist.barrier()
  rank 1 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  rank 0 ran out of data after 3 batches
  Case: uneven_inputs
  Fix: Train inside `model.join()`. A rank that has finished contributes zero gradients, and takes
  the last rank's weights at the end. It does not cover collectives of your own in the loop. Or give
  every rank the same number of batches, as `DistributedSampler` does.""",
    find=find,
)
