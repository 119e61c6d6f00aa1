"""At the first checked step where the ranks' parameters differ, their gradients differ too.

The finding says why. For example, the forward pass bypassed the DDP wrapper or ran under `no_sync()`, a second backward
pass followed one forward pass, DDP's hooks did not run, DDP found no tensors in the output of a `static_graph` model,
or the program changed the gradients after DDP had averaged them. The finding points to the line of `no_sync()`, of the
backward pass, or else of the optimizer step.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import step_inputs
from ddprepro.check.replicas.divergence_search import CheckedSteps, find_divergences, replica_histories
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording

# These three tables are keyed by UnreducedStep.why.
_REASONS = {
    "never_called": "no forward pass has gone through the DDP wrapper",
    "no_forward": "no forward pass went through the DDP wrapper since the previous step",
    "no_sync": "the last forward pass before this step ran with gradient synchronization off, as under no_sync()",
    "no_backward": "no backward() followed the forward pass (torch.autograd.grad does not trigger DDP's all-reduce)",
    "second_backward": "DDP reduces only in the first backward pass after a forward pass, and there was a second one",
    "hooks_lost": "DDP's hooks did not run in the backward pass, although gradient synchronization was on",
    "output_unseen": "the backward pass reached no tensor that DDP found in the model's output, as static_graph needs",
    "unused": "some parameters got no gradient, and DDP was still waiting for them",
}
_CASES = {"never_called": "bypass_wrapper", "no_sync": "step_without_sync", "output_unseen": "static_graph_output"}
_FIXES = {
    "unused": "Pass `find_unused_parameters=True`, or freeze or remove those parameters before you wrap the model.",
    "hooks_lost": "If you convert the model or replace a parameter after you wrap it in DDP, wrap it again afterwards.",
    "no_backward": "Call `backward()`, or all-reduce the result of `torch.autograd.grad` before the optimizer step.",
}


def _find_hidden_by_zero_optimizer(steps: CheckedSteps) -> Iterator[RuleResult]:
    """Report the first step with unreduced gradients under ZeroRedundancyOptimizer, which keeps the replicas equal."""
    for first, *others in steps:
        unreduced = first.unreduced
        if not (unreduced and step_inputs(first).shares_weights):
            continue
        if any(other.unreduced and other.unreduced.gradients != unreduced.gradients for other in others):
            message = f"The ranks' gradients differ in step {first.step}, because {_REASONS[unreduced.why]}."
            effect = "ZeroRedundancyOptimizer keeps the weights equal, but updates each from only one rank's gradient."
            location = location_of(unreduced.position or first.position)
            yield RuleResult(message, location, [effect], _CASES.get(unreduced.why), fix=_FIXES.get(unreduced.why))
            return


def find(recording: Recording) -> Iterator[RuleResult]:
    for history in replica_histories(recording):
        if not history.divergence:
            yield from _find_hidden_by_zero_optimizer(history.steps)
    for divergence in find_divergences(recording):
        weights = divergence.pair.first
        if divergence.cause == "unreduced" and (unreduced := weights.unreduced):
            reason = f"The gradients differ too, because {_REASONS[unreduced.why]}."
            position = unreduced.position or weights.position
            yield divergence.as_result(position, reason, case=_CASES.get(unreduced.why), fix=_FIXES.get(unreduced.why))
        elif divergence.cause == "changed_after_reduction":
            reason = "The gradients differ too. DDP had averaged them, so they were changed after the backward pass."
            fix = "Put any per-rank factor or term in the loss. After backward, treat all ranks' gradients equally."
            yield divergence.as_result(weights.position, reason, fix=fix)


RULE = Rule(
    kind="silent",
    title="An optimizer step used gradients that were not averaged across the ranks",
    fix="Give the last backward pass before each step its own forward pass, through DDP and outside `no_sync()`.",
    checks="parameters across ranks",
    needs=required_evidence.REPLICAS,
    supersedes=("parameters_differ",),
    cases=("bypass_wrapper", "step_without_sync", "static_graph_output"),
    example="""\
gradients_not_averaged at train.py:11
  The parameters of ranks 0 and 1 differ after step 1.
  Parameters that differ: weight, bias
  They differ by up to 0.042, and their largest absolute value is 0.45.
  The gradients differ too, because no forward pass has gone through the DDP wrapper.
  Case: bypass_wrapper
  Fix: ...""",
)
