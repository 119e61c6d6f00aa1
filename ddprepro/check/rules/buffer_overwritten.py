"""DDP broadcasts rank 0's buffers at the start of each forward pass.

This rule reports a broadcast that changed a buffer that autograd had saved in an earlier forward pass. The backward
pass then computed gradients from the new value. Before torch 2.12, autograd raises an error instead.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.grouping import group_by
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import BufferOverwritten
from ddprepro.text import join_with_limit


def find(recording: Recording) -> Iterator[RuleResult]:
    for events in group_by(recording.events_of(BufferOverwritten), lambda event: location_of(event.position)):
        message = "In this forward pass, DDP overwrote a buffer that an earlier one had saved for the backward pass."
        names = sorted({event.name for event in events})
        evidence = [f"Buffers that DDP overwrote with rank 0's values: {join_with_limit(names)}"]
        yield RuleResult(message, location_of(events[0].position), evidence, "double_forward_buffer")


RULE = Rule(
    kind="silent",
    title="DDP overwrote a buffer between a forward pass and its backward pass",
    checks="buffers saved for backward",
    needs=required_evidence.BUFFER_BROADCASTS,
    cases=("double_forward_buffer",),
    example="""\
buffer_overwritten at train.py:60
  In this forward pass, DDP overwrote a buffer that an earlier one had saved for the backward
  pass.
  Buffers that DDP overwrote with rank 0's values: scale
  Case: double_forward_buffer
  Fix: ...""",
)
