"""The optimizer holds parameters that the model no longer uses, so its steps do not change the model.

An optimizer keeps the parameter objects that it was given. `fully_shard`, FSDP1, `parallelize_module` and `to_empty`
replace those objects, and so does an assignment of a new layer. After a forward pass, FSDP2's root module also holds
temporary, unsharded parameters until the next backward pass.

This rule needs two facts, in every checked step of the optimizer. Some of its parameters get no gradient, and belong to
no module that ddprepro can find, or all of them are another copy of the model. Some of the model's parameters get a
gradient, but are in no optimizer and do not change.

If the two sets have different shapes and the optimizer also trains other parameters, the rule gives only advice. A
part of the model that is only left out of the optimizer is not reported.
"""

from collections.abc import Iterator

from ddprepro.check import model_evidence
from ddprepro.check.grouping import group_by
from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import UntrainedParameters
from ddprepro.text import counted, join_with_limit


def _report(event: UntrainedParameters) -> RuleResult:
    message = "The optimizer holds parameters that the model does not use, in place of the model's own."
    evidence = [
        "Parameters that get gradients, "
        f"but did not change in {counted(event.step, 'step')}: {join_with_limit(event.names, 4, event.count)}",
        f"Of the optimizer's {counted(event.trainable, 'parameter')}, {event.idle} got no gradient.",
    ]
    is_certain = event.shapes_match or event.idle == event.trainable
    case = "fsdp_stale_optimizer" if event.owner == "fsdp" and event.shapes_match else None
    return RuleResult(message, location_of(event.optimizer_at), evidence, case, is_advice=not is_certain)


def find(recording: Recording) -> Iterator[RuleResult]:
    events = [logged.event for _, logged in first_job_events(recording, UntrainedParameters)]
    for same_line in group_by(events, lambda event: event.optimizer_at):
        last = max(same_line, key=lambda event: event.step)
        if last.step > 1 and all(event.count for event in same_line):
            yield _report(last)


RULE = Rule(
    kind="silent",
    title="The optimizer holds other parameters than the model's",
    fix="Create the optimizer after the last call that replaces or shards the parameters, and before any forward pass.",
    checks="parameters of the optimizer",
    needs=model_evidence.OPTIMIZER_PARAMETERS,
    supersedes=("parameters_differ", "state_differs_before_step"),
    cases=("fsdp_stale_optimizer",),
    example="""\
parameters_not_trained at train.py:103
  The optimizer holds parameters that the model does not use, in place of the model's own.
  Parameters that get gradients, but did not change in 6 steps: 0.weight, 0.bias, 1.weight, 1.bias
  and 4 more
  Of the optimizer's 8 parameters, 8 got no gradient.
  Case: fsdp_stale_optimizer
  Fix: ...""",
)
