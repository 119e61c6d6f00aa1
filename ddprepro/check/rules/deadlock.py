from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.rule import Fault, Rule
from ddprepro.check.stuck import deadlock_fault, is_in_a_step, is_point_to_point
from ddprepro.evidence.model import Wait
from ddprepro.evidence.recording import Recording


def _place_and_remark(waits: list[Wait]) -> tuple[Wait, str]:
    if unanswered := list(filter(is_point_to_point, waits)):
        return unanswered[0], "a send or a recv returns only once its peer makes the opposite call"
    if len({(wait.call, wait.frame) for wait in waits}) == 1:
        return waits[
            0
        ], "the ranks are on one line, but their calls do not match: look at the group, the source and the count"
    if all(map(is_in_a_step, waits)):
        return waits[0], "the ranks are in different parts of their training steps"
    odd = min(waits, key=lambda wait: (is_in_a_step(wait), sum(other.frame == wait.frame for other in waits)))
    return odd, "the ranks are in different collectives: some skipped one, or they make them in another order"


def find(recording: Recording) -> Iterator[Fault]:
    if recording.deadlock:
        wait, remark = _place_and_remark(recording.deadlock)
        yield deadlock_fault(recording, wait.frame.location, remark)


RULE = Rule(
    id="deadlock",
    kind="hang",
    title="Every rank waits for another",
    explanation="""\
Every rank is motionless in a distributed call, and nothing can release any of them. This gives each one's call and
line, where no other rule can tell why. An async handle's `wait()` counts as a call only in a file that makes such
handles.""",
    checks="deadlock",
    needs=needs.PROOF,
    sample="""\
deadlock at train.py:13
  every rank waits for another, so the job was ended
  ranks 0-1 in recv at train.py:13: dist.recv(torch.ones(1), 1 - rank)
  a send or a recv returns only once its peer makes the opposite call""",
    find=find,
)
