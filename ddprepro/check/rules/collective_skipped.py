from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.rule import Fault, Rule
from ddprepro.check.stuck import deadlock_fault, had_less_data, is_point_to_point
from ddprepro.evidence.model import Wait
from ddprepro.evidence.recording import Recording


def _own_rank_tests(wait: Wait, waits: list[Wait]) -> list[str]:
    """Those that some other rank is in neither branch of."""
    tests = wait.surroundings.rank_tests
    return [test for test in tests if not all(test in other.surroundings.rank_tests for other in waits)]


def find(recording: Recording) -> Iterator[Fault]:
    waits = recording.deadlock
    if any(map(is_point_to_point, waits)) or any(had_less_data(one, other) for one in waits for other in waits):
        return
    evaluating = [wait for wait in waits if wait.call == "DDP.forward" and wait.progress.evaluating]
    guarded = {tests[0]: wait for wait in waits if (tests := _own_rank_tests(wait, waits))}
    if 0 < len(evaluating) < len(waits):
        why = "a forward in eval mode still broadcasts the buffers, and needs every rank"
        # Otherwise every rank may be validating, on shards of different lengths.
        is_alone = _own_rank_tests(evaluating[0], waits) or not all(wait.progress.evaluating for wait in waits)
        yield deadlock_fault(recording, evaluating[0].frame.location, why, "rank0_validation" if is_alone else None)
    elif len(guarded) == 1:  # two may be a pair that was meant to meet
        ((test, wait),) = guarded.items()
        why = f"the {wait.call} is under the test of the rank at {test}, and needs every rank"
        yield deadlock_fault(recording, wait.frame.location, why, "rank0_only_collective")


RULE = Rule(
    id="collective_skipped",
    kind="hang",
    title="Some ranks make a collective call that the others never make",
    explanation="""\
In a deadlock, some ranks are in a call under an `if` that looks at the rank, and the others are outside it. Or some
are in a forward through DDP in eval mode, which broadcasts the buffers.""",
    fix="Make the call as often on every rank, or evaluate through `model.module`, which makes none.",
    checks="deadlock",
    needs=needs.PROOF,
    supersedes=("deadlock", "loop_left_early"),
    cases=("rank0_only_collective", "rank0_validation"),
    sample="""\
collective_skipped at train.py:16
  every rank waits for another, so the job was ended
  rank 0 in barrier at train.py:16: dist.barrier()
  rank 1 in DDP.forward at train.py:11: model(inputs).pow(2).mean().backward()
  the barrier is under the test of the rank at train.py:15, and needs every rank
  Case: rank0_only_collective
  Fix: Compute on every rank, and guard only the output. `dist.reduce(..., dst=0)` is no way out:
  every rank must call that too. Removing the barrier only pairs rank 0's call with some later
  collective.""",
    find=find,
)
