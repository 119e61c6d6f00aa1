from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import inputs_of
from ddprepro.check.replicas.divergence_search import courses, drifts
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording

_REASONS = {
    "never_called": "no forward has gone through the wrapper",
    "no_forward": "no forward went through the wrapper since the step before",
    "no_sync": "the last forward before this step had synchronisation off",
    "no_backward": "no backward() followed the forward; torch.autograd.grad does not make DDP reduce",
    "second_backward": "DDP reduces in the first backward after a forward only, and there was another",
    "hooks_lost": "backward made no reduction after a forward that asked for one: DDP's hooks did not run",
    "output_unseen": "backward met no tensor that DDP found in the output, where a static graph's reduction starts",
    "unused": "some parameters got no gradient, so DDP's reduction was left waiting for them",
}
_CASES = {"never_called": "bypass_wrapper", "no_sync": "step_without_sync", "output_unseen": "static_graph_output"}
_FIXES = {
    "unused": "Pass `find_unused_parameters=True`, or freeze or remove those parameters before wrapping.",
    "hooks_lost": "If the model was converted, or a parameter replaced, after wrapping: wrap it again afterwards.",
    "no_backward": "Call `backward()`, or all-reduce what `torch.autograd.grad` returns before the step.",
    "changed": "Apply a rank's own factor or term to its loss, before backward. Change gradients alike on every rank.",
}
_CHANGED = "DDP had averaged them, so each rank changed its own between the backward and this step"


def _under_a_sharded_optimizer(recording: Recording) -> Iterator[RuleResult]:
    """It keeps the weights equal, though each part of them follows one rank's gradient."""
    for course in courses(recording):
        for first, *others in course.series if not course.drift else ():
            ours = first.unreduced
            differ = ours and any(one.unreduced and one.unreduced.gradients != ours.gradients for one in others)
            if ours and differ and inputs_of(first).shares_weights:
                message = f"the ranks' gradients differ in step {first.step}, and {_REASONS[ours.why]}"
                why = "ZeroRedundancyOptimizer keeps the weights equal, but each part follows one rank's gradient"
                location = location_of(ours.position or first.position)
                yield RuleResult(message, location, [why], _CASES.get(ours.why), fix=_FIXES.get(ours.why))
                break


def find(recording: Recording) -> Iterator[RuleResult]:
    yield from _under_a_sharded_optimizer(recording)
    for drift in drifts(recording):
        ours, step_at = drift.pair.ours.unreduced, drift.pair.ours.position
        if drift.cause == "unreduced" and ours:
            evidence = [*drift.measurement, f"the gradients differ too, and {_REASONS[ours.why]}"]
            location = location_of(ours.position or step_at)
            yield RuleResult(
                drift.message, location, evidence, _CASES.get(ours.why), drift.model, fix=_FIXES.get(ours.why)
            )
        elif drift.cause == "changed_after_reduction":
            evidence = [*drift.measurement, f"the gradients differ too; {_CHANGED}"]
            yield RuleResult(drift.message, location_of(step_at), evidence, subject=drift.model, fix=_FIXES["changed"])


RULE = Rule(
    id="gradients_not_averaged",
    kind="silent",
    title="A step used gradients that DDP did not reduce",
    explanation="""\
At the step where the parameters are first seen to differ, so do the gradients. The finding says why: the forward went
round the wrapper or ran under `no_sync()`, it had already served another backward, DDP's hooks did not run, a static
graph's output hid its tensors, or the gradients were changed after the reduction. The line is that of `no_sync()`, of
the backward, or else of the step.""",
    fix="Give the last backward before each step a forward of its own, through the wrapper and outside `no_sync()`.",
    checks="parameters across ranks",
    needs=required_evidence.WEIGHTS,
    supersedes=("parameters_differ",),
    cases=("bypass_wrapper", "step_without_sync", "static_graph_output"),
    example="""\
gradients_not_averaged at train.py:11
  parameters differ between ranks 0 and 1 after step 1
  differing: weight, bias
  size: up to 0.042, among weights of up to 0.45
  the gradients differ too, and no forward has gone through the wrapper
  Case: bypass_wrapper
  Fix: Send everything that needs gradients through `model(...)`. Move a custom method's work into
  `forward`, with an argument to choose it if need be.""",
    find=find,
)
