from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import UnusedParameters
from ddprepro.text import some_of


def find(recording: Recording) -> Iterator[RuleResult]:
    failure, events = first_failure(recording), recording.seen(UnusedParameters)
    if failure and any(seen.origin == (failure.process.node, failure.process.pid) for seen in events):
        names = list(dict.fromkeys(name for seen in events for name in seen.event.names))
        evidence = [f"got no gradient: {some_of(names, most=20)}"] if names else []
        if any(seen.event.searched for seen in events):
            evidence.append("find_unused_parameters is on, so the forward used them, and backward did not reach them")
            yield RuleResult(failure.describe(), failure.location, evidence)
        elif names:
            yield RuleResult(failure.describe(), failure.location, evidence, "unused_parameters")


RULE = Rule(
    id="parameters_unused",
    kind="failure",
    title="A parameter that DDP waits for got no gradient",
    explanation="""\
DDP raised because the last backward left some gradients unreduced. torch gives the parameters' numbers, or nothing;
this gives their names.""",
    checks="exceptions",
    needs=required_evidence.EXCEPTIONS,
    supersedes=("job_failed", "parameters_differ", "gradients_not_averaged"),
    cases=("unused_parameters",),
    example="""\
parameters_unused at train.py:40
  RuntimeError in rank 1 at train.py:40: Expected to have finished reduction in the prior iteration
  before starting a new one. ...
  got no gradient: classification.weight, classification.bias
  Case: unused_parameters
  Fix: Pass `find_unused_parameters=True`, which costs a walk over the graph in each step. If the
  same parameters are always unused, remove or freeze them before wrapping instead.
  `TORCH_DISTRIBUTED_DEBUG=INFO` names them in the error.""",
    find=find,
)
