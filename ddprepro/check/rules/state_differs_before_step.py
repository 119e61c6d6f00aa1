from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Drift, inputs_of
from ddprepro.check.replicas.divergence_search import drifts
from ddprepro.check.replicas.group_by_model import of_the_first_job
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import DdpCreated, OptimizerStepped, WeightChecksums
from ddprepro.text import name_ranks, some_of

_STEP_TOGETHER = "Step on every rank or on none: all-reduce the flag that decides it."
_START_ALIKE = "Broadcast rank 0's weights before the first step, as DDP does when it is built."


def _fewer_steps(drift: Drift) -> RuleResult:
    ahead, behind = sorted((drift.pair.ours, drift.pair.theirs), key=lambda one: inputs_of(one).reductions)
    why = (
        f"rank {behind.ddp.rank} left out an optimizer step: it took this one after {inputs_of(behind).reductions} "
        f"reductions of gradients, and rank {ahead.ddp.rank} after {inputs_of(ahead).reductions}"
    )
    location = location_of(ahead.position)
    return RuleResult(drift.message, location, [*drift.measurement, why], subject=drift.model, fix=_STEP_TOGETHER)


def _changed(drift: Drift) -> RuleResult:
    ours, of_weights = drift.pair.ours, drift.cause == "weights"
    what = "the weights" if of_weights else f"the optimizer's {some_of(drift.state)}"
    evidence = [*drift.measurement, f"{what} differed before that step"]
    loads = {
        one.ddp.rank: position
        for one in (ours, drift.pair.theirs)
        if (position := inputs_of(one).loaded_weights if of_weights else inputs_of(one).loaded_state)
    }
    if loads:
        evidence.append(f"load_state_dict was called on {name_ranks(loads)}" + " only" * (len(loads) == 1))
        case = "resume_on_one_rank" if len(loads) == 1 else None
        return RuleResult(drift.message, location_of(next(iter(loads.values()))), evidence, case, drift.model)
    if of_weights and ours.step == 1 and ours.ddp.kind == "loose":
        evidence.append("no wrapper holds them, so nothing made them equal at the start")
        return RuleResult(drift.message, location_of(ours.built_at), evidence, subject=drift.model, fix=_START_ALIKE)
    since = f"step {drift.last_equal}" if drift.last_equal else f"the wrapping at {location_of(ours.built_at)}"
    evidence.append(f"a rank changed its own outside any step, since {since}")
    return RuleResult(drift.message, location_of(ours.position), evidence, subject=drift.model)


def _never_stepped(recording: Recording) -> Iterator[RuleResult]:
    built, stepped = (
        {rank for rank, _ in of_the_first_job(recording, kind)} for kind in (DdpCreated, OptimizerStepped)
    )
    samples = [seen.event for _, seen in of_the_first_job(recording, WeightChecksums) if seen.event.ddp.kind == "ddp"]
    # A third reduction needs the others to have come through the step after the second.
    later = next((one for one in samples if one.step >= 3 and inputs_of(one).is_reduced), None)
    is_shared_by_hand = any(inputs_of(one).exchanges for one in samples)
    if not later or is_shared_by_hand or any(node.evidence_lost for node in recording.nodes):
        return
    if idle := (built - stepped) & set(later.ddp.group or built):
        message = f"{name_ranks(idle)} took no optimizer step while rank {later.ddp.rank} trained the same DDP"
        yield RuleResult(
            message, location_of(later.position), ["DDP shares gradients, and not weights"], fix=_STEP_TOGETHER
        )


def find(recording: Recording) -> Iterator[RuleResult]:
    for drift in drifts(recording):
        if drift.cause == "fewer_steps":
            yield _fewer_steps(drift)
        elif drift.cause in ("weights", "state"):
            yield _changed(drift)
    yield from _never_stepped(recording)


RULE = Rule(
    id="state_differs_before_step",
    kind="silent",
    title="Weights or optimizer state were changed on some ranks only",
    explanation="""\
DDP makes the weights equal once, when it is built, and after that only averages gradients. Here the weights or the
optimizer's state already differed when a step began, though the step before had left them equal: a rank loaded a
checkpoint, changed its weights, or left out a step. The line is that of `load_state_dict`, or else of the step.""",
    fix="Make the change on every rank, with the same values; or make it on one, and broadcast the result.",
    checks="parameters across ranks",
    needs=required_evidence.WEIGHTS,
    supersedes=("parameters_differ", "hyperparameters_differ"),
    cases=("resume_on_one_rank",),
    example="""\
state_differs_before_step at train.py:14
  parameters differ between ranks 0 and 1 after step 1
  differing: weight, bias
  size: up to 0.41, among weights of up to 0.42
  the weights differed before that step
  load_state_dict was called on rank 0 only
  Case: resume_on_one_rank
  Fix: ...""",
    find=find,
)
