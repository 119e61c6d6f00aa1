from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.buffer_diff import updated_apart
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import some_of


def find(recording: Recording) -> Iterator[RuleResult]:
    for names, position in updated_apart(recording, is_broadcast=False):
        message = "each rank updates a buffer in its own way, and nothing makes them equal"
        yield RuleResult(message, location_of(position), [f"differing: {some_of(names)}"])


RULE = Rule(
    id="buffers_differ",
    kind="advice",
    title="The ranks' buffers drift apart",
    explanation="""\
The ranks share their weights, but each keeps its own codebook, running mean or other buffer, and a checkpoint has one
rank's. Nothing broadcasts it: DDP was told not to, or the model is under FSDP or under no wrapper. That is right for a
cache or a rank's own queue. BatchNorm's running statistics are left out.""",
    fix="All-reduce the statistics that update the buffer, so that every rank makes the same update.",
    checks="updates of buffers",
    needs=required_evidence.BUFFER_UPDATES,
    example="""\
buffers_differ at train.py:18
  each rank updates a buffer in its own way, and nothing makes them equal
  differing: total
  Fix: All-reduce the statistics that update the buffer, so that every rank makes the same update.""",
    find=find,
)
