"""DDP copies rank 0's buffers to every rank in each forward pass, and never averages them.

If each rank updates a buffer from its own batch, the buffer therefore reflects only rank 0's samples. Typical examples
are a codebook, a queue and a running mean. The same is true of BatchNorm's running statistics, but that is expected,
so this rule does not report them.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.buffer_diff import differing_buffers
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import join_with_limit


def find(recording: Recording) -> Iterator[RuleResult]:
    for names, position in differing_buffers(recording, is_broadcast=True):
        message = "Each rank updates a buffer differently, and DDP then overwrites it with rank 0's value."
        evidence = [f"Buffers that keep only rank 0's updates: {join_with_limit(names)}"]
        yield RuleResult(message, location_of(position), evidence, "unreduced_buffer")


RULE = Rule(
    kind="advice",
    title="Only rank 0's updates to a buffer are kept",
    checks="buffer updates",
    needs=required_evidence.BUFFER_UPDATES,
    cases=("unreduced_buffer",),
    example="""\
buffer_updates_lost at train.py:23
  Each rank updates a buffer differently, and DDP then overwrites it with rank 0's value.
  Buffers that keep only rank 0's updates: total
  Case: unreduced_buffer
  Fix: ...""",
)
