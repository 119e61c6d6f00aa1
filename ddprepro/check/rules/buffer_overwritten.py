from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import BufferOverwritten
from ddprepro.text import some_of


def find(recording: Recording) -> Iterator[RuleResult]:
    names: dict[str | None, set[str]] = {}
    for event in recording.of(BufferOverwritten):
        names.setdefault(location_of(event.position), set()).add(event.name)
    for location, overwritten in names.items():
        yield RuleResult(
            "this forward overwrote a buffer that an earlier forward had saved, and backward then used it",
            location,
            [f"overwritten with rank 0's value: {some_of(sorted(overwritten))}"],
            "double_forward_buffer",
        )


RULE = Rule(
    id="buffer_overwritten",
    kind="silent",
    title="DDP overwrote a buffer between a forward and its backward",
    explanation="""\
Each forward through DDP starts by broadcasting rank 0's buffers. Here that changed one that the graph of an earlier
forward held, and backward then used it. Before torch 2.12 autograd raises instead.""",
    checks="buffers between forwards",
    needs=required_evidence.BUFFERS,
    cases=("double_forward_buffer",),
    example="""\
buffer_overwritten at train.py:60
  this forward overwrote a buffer that an earlier forward had saved, and backward then used it
  overwritten with rank 0's value: scale
  Case: double_forward_buffer
  Fix: Call `backward()` after each forward: the gradients add up. Or let autograd save a tensor
  that DDP does not know, by dividing by `self.scale.clone()` (`fixed_clone.py`).""",
    find=find,
)
