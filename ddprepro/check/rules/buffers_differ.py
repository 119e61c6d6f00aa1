"""The ranks train the same weights, but each keeps its own value of a buffer, such as a codebook or a running mean.

A checkpoint then holds the value from only one rank. Nothing broadcasts the buffer, because DDP was given
`broadcast_buffers=False`, or the model uses FSDP or has no wrapper. This is correct for a cache, or for a queue that
belongs to one rank. This rule does not report BatchNorm's running statistics.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.buffer_diff import differing_buffers
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import join_with_limit


def find(recording: Recording) -> Iterator[RuleResult]:
    for names, position in differing_buffers(recording, is_broadcast=False):
        message = "Each rank updates a buffer differently, and nothing synchronizes it between the ranks."
        yield RuleResult(message, location_of(position), [f"Buffers that differ: {join_with_limit(names)}"])


RULE = Rule(
    kind="advice",
    title="The ranks' buffers diverge",
    fix="All-reduce the statistics that update the buffer, so that every rank makes the same update.",
    checks="buffer updates",
    needs=required_evidence.BUFFER_UPDATES,
    example="""\
buffers_differ at train.py:23
  Each rank updates a buffer differently, and nothing synchronizes it between the ranks.
  Buffers that differ: total
  Fix: All-reduce the statistics that update the buffer, so that every rank makes the same update.""",
)
