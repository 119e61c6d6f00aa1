from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Drift
from ddprepro.check.replicas.divergence_search import courses, drifts
from ddprepro.check.replicas.unwrapped_models import has_a_wrapper
from ddprepro.check.replicas.weight_diff import names_in
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import some_of

_IF_MEANT = (
    "If each rank is meant to train its own model, pass `--ignore parameters_outside_ddp`. "
    "If not, wrap the model in `DistributedDataParallel`."
)


def _late(drift: Drift) -> RuleResult:
    built = location_of(drift.pair.ours.built_at) or "a line of a library"
    why = f"they were frozen or absent when DDP was built at {built}, so it never averages them"
    location = location_of(drift.pair.ours.position)
    return RuleResult(drift.message, location, [*drift.measurement, why], "late_parameters", drift.model)


def _loose(drift: Drift, is_beside_a_wrapper: bool) -> RuleResult:
    layout, optimizer_at = drift.pair.layout, drift.pair.ours.built_at
    made_at = dict(zip(names_in(layout), layout.made_at, strict=False)).get(drift.gradients[0])
    optimizer = f"the optimizer built at {optimizer_at.location}" if optimizer_at else "an optimizer"
    holder = "no wrapper holds them" if is_beside_a_wrapper else "no DistributedDataParallel was built"
    evidence = [*drift.measurement, f"their gradients differ too: {optimizer} trains them, and {holder}"]
    if is_beside_a_wrapper:
        return RuleResult(
            drift.message, location_of(made_at or optimizer_at), evidence, "unwrapped_parameters", drift.model
        )
    if any("all_reduce" in one.exchanges for one in drift.inputs):
        evidence.append("the program makes an all_reduce of their size, but the step did not use its result")
    return RuleResult(drift.message, location_of(optimizer_at), evidence, subject=drift.model)


def _advice(recording: Recording) -> Iterator[RuleResult]:
    for course in courses(recording):
        if course.drift and course.doubt:
            evidence = [*course.drift.measurement, f"no wrapper holds them, which may be meant: {course.doubt}"]
            location = location_of(course.drift.pair.ours.built_at)
            yield RuleResult(course.drift.message, location, evidence, is_advice=True, fix=_IF_MEANT)
            return


def find(recording: Recording) -> Iterator[RuleResult]:
    outside = [drift for drift in drifts(recording) if drift.cause == "outside"]
    if has_a_wrapper(recording):
        for drift in outside:
            yield _loose(drift, is_beside_a_wrapper=True) if drift.pair.ours.ddp.kind == "loose" else _late(drift)
    elif outside:  # the one cause is that nothing was wrapped, so it explains the drift of every model
        fault = _loose(outside[0], is_beside_a_wrapper=False)
        others = sorted({at for drift in outside if (at := location_of(drift.pair.ours.built_at))} - {fault.location})
        also = [f"the same is true of the optimizers built at {some_of(others)}"] if others else []
        yield replace(fault, evidence=fault.evidence + also, subject=None)
    yield from _advice(recording)


RULE = Rule(
    id="parameters_outside_ddp",
    kind="silent",
    title="An optimizer trains parameters that DDP does not average",
    explanation="""\
The parameters that differ have gradients that differ, and no wrapper reduces them: a head, a loss's own weights, a
model that was never wrapped, or parameters that were unfrozen, added or replaced after DDP was built.

A job may mean to train a different model on each rank. With no wrapper at all, this is a finding only on evidence that
it does not: a DistributedSampler, an all-reduce of the parameters' size, a single checkpoint of the model, or a whole
run from equal weights with no loader that gives each rank all the data. It is advice if each rank saves its own
checkpoint, if the ranks use different settings, if only a part is averaged, or if the model is a short-lived copy.
Beside a wrapper, it is also advice for a model that trains at another time than the wrapped one and is never saved. To
silence the advice, pass `--ignore parameters_outside_ddp`.""",
    fix="Wrap the model in `DistributedDataParallel` on every path through the program, or average its gradients "
    "before each step.",
    checks="parameters across ranks",
    needs=required_evidence.WEIGHTS,
    supersedes=("parameters_differ", "gradients_not_averaged", "hyperparameters_differ"),
    cases=("late_parameters", "unwrapped_parameters"),
    example="""\
parameters_outside_ddp at train.py:42
  parameters differ between ranks 0 and 1 after step 4
  differing: 0.weight, 0.bias
  size: up to 0.044, among weights of up to 0.48
  they were frozen or absent when DDP was built at train.py:48, so it never averages them
  Case: late_parameters
  Fix: Wrap `model.module` again, on every rank, after the change, and drop the old wrapper. The
  optimizer can stay, since wrapping keeps the same parameter objects; only new parameters must be
  added to it.""",
    find=find,
)
