"""DDP raised an error because some parameters got no gradient in the last backward pass.

DDP could therefore not finish reducing the gradients. torch's error gives at most the indices of those parameters, and
this rule gives their names. If the job hangs before DDP can raise the error, `step_skipped` reports them.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import UnusedParameters
from ddprepro.text import join_with_limit


def find(recording: Recording) -> Iterator[RuleResult]:
    failure = first_failure(recording)
    events = recording.logged_events(UnusedParameters)
    if failure and any(logged.process_key == (failure.process.node, failure.process.pid) for logged in events):
        names = list(dict.fromkeys(name for logged in events for name in logged.event.names))
        evidence = [f"Parameters that got no gradient: {join_with_limit(names, 20)}"] if names else []
        if any(logged.event.searched for logged in events):
            reason = "find_unused_parameters is on, so the forward pass used them, but backward did not reach them."
            yield RuleResult(failure.describe(), failure.location, [*evidence, reason])
        elif names:
            yield RuleResult(failure.describe(), failure.location, evidence, "unused_parameters")


RULE = Rule(
    kind="failure",
    title="DDP waited for the gradient of a parameter that got none",
    checks="",  # It only adds names to an error, which the check "exceptions" reports even without them.
    needs=required_evidence.UNUSED_PARAMETERS,
    supersedes=("job_failed", "parameters_differ", "gradients_not_averaged", "step_skipped"),
    cases=("unused_parameters",),
    example="""\
parameters_unused at train.py:40
  RuntimeError in rank ... at train.py:40: Expected to have finished reduction in the prior
  iteration before starting a new one. ...
  Parameters that got no gradient: classification.weight, classification.bias
  Case: unused_parameters
  Fix: ...""",
)
