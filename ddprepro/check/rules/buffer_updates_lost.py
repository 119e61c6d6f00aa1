from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.buffer_diff import updated_apart
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import some_of


def find(recording: Recording) -> Iterator[RuleResult]:
    for names, position in updated_apart(recording, is_broadcast=True):
        yield RuleResult(
            "each rank updates a buffer in its own way, and the next forward overwrites it with rank 0's",
            location_of(position),
            [f"only rank 0's updates last, in: {some_of(names)}"],
            "unreduced_buffer",
        )


RULE = Rule(
    id="buffer_updates_lost",
    kind="advice",
    title="Only rank 0's updates of a buffer last",
    explanation="""\
DDP copies rank 0's buffers to every rank at each forward; it never averages them. A codebook, a queue or a running
centre that each rank updates from its own batch therefore learns from rank 0's samples alone. The same is true of
BatchNorm's running statistics, which are left out, as that is expected of them.""",
    checks="updates of buffers",
    needs=required_evidence.BUFFER_UPDATES,
    cases=("unreduced_buffer",),
    example="""\
buffer_updates_lost at train.py:18
  each rank updates a buffer in its own way, and the next forward overwrites it with rank 0's
  only rank 0's updates last, in: total
  Case: unreduced_buffer
  Fix: ...""",
    find=find,
)
