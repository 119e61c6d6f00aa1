"""DDP makes the ranks' weights equal once, when it is built. After that, it only averages the gradients.

This rule reports weights or optimizer state that already differed when a step began, although the previous step had
left them equal. Some rank loaded a checkpoint, changed its weights, or skipped an optimizer step. The finding points to
the `load_state_dict` call, or else to the optimizer step.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Divergence, step_inputs
from ddprepro.check.replicas.divergence_search import find_divergences
from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import DdpCreated, OptimizerStepped, WeightChecksums
from ddprepro.text import format_ranks, join_with_limit

_SKIPPED_STEP_FIX = "Call `optimizer.step()` on every rank or on none. All-reduce the flag that decides whether to."


def _report_skipped_step(divergence: Divergence) -> RuleResult:
    pair = divergence.pair
    stepping, skipping = sorted((pair.first, pair.second), key=lambda weights: step_inputs(weights).reductions)
    reason = (
        f"Rank {skipping.ddp.rank} skipped an earlier step. It took this one after {step_inputs(skipping).reductions} "
        f"gradient reductions, but rank {stepping.ddp.rank} took it after {step_inputs(stepping).reductions}."
    )
    return divergence.as_result(stepping.position, reason, fix=_SKIPPED_STEP_FIX, suspect=skipping.ddp.rank)


def _report_change_outside_step(divergence: Divergence) -> RuleResult:
    first = divergence.pair.first
    if divergence.cause == "weights":
        summary = "The weights already differed before that step."
        positions = [inputs.loaded_weights for inputs in divergence.inputs]
    else:
        keys = join_with_limit(divergence.differing_state)
        summary = f"The optimizer state ({keys}) already differed before that step."
        positions = [inputs.loaded_state for inputs in divergence.inputs]
    if all(positions):
        reason = f"load_state_dict was called on {format_ranks([first.ddp.rank, divergence.pair.second.ddp.rank])}."
        return divergence.as_result(positions[0], summary, reason)
    if any(positions):
        loading = first if positions[0] else divergence.pair.second
        reason = f"Of these two ranks, only rank {loading.ddp.rank} called load_state_dict."
        return divergence.as_result(
            positions[0] or positions[1], summary, reason, case="resume_on_one_rank", suspect=loading.ddp.rank
        )
    if divergence.cause == "weights" and first.step == 1 and divergence.is_unwrapped:
        reason = "They are in no DDP or FSDP wrapper, so nothing made them equal at the start."
        fix = "Broadcast rank 0's weights before the first step, as DDP does when it is built."
        return divergence.as_result(first.built_at, summary, reason, fix=fix)
    since = f"step {divergence.last_equal_step}"
    if not divergence.last_equal_step:
        since = f"the model was wrapped at {first.built_at.location}" if first.built_at else "the model was wrapped"
    reason = f"A rank changed its copy outside an optimizer step, at some time after {since}."
    return divergence.as_result(first.position, summary, reason)


def _find_ranks_that_never_step(recording: Recording) -> Iterator[RuleResult]:
    ranks_with_ddp = {rank for rank, _ in first_job_events(recording, DdpCreated)}
    stepping_ranks = {rank for rank, _ in first_job_events(recording, OptimizerStepped)}
    records = [logged.event for _, logged in first_job_events(recording, WeightChecksums)]
    records = [weights for weights in records if weights.ddp.kind == "ddp"]
    # A third gradient reduction shows that the other ranks got past the place where they should have stepped.
    later = next((weights for weights in records if weights.step >= 3 and step_inputs(weights).is_reduced), None)
    is_synchronized_manually = any(step_inputs(weights).exchanges for weights in records)
    if not later or is_synchronized_manually or any(node.evidence_lost for node in recording.nodes):
        return
    if idle := (ranks_with_ddp - stepping_ranks) & set(later.ddp.group or ranks_with_ddp):
        message = f"Rank {later.ddp.rank} trained a DDP model, but {format_ranks(idle)} took no optimizer step."
        reason = "DDP synchronizes gradients, not weights, so every rank must update its own replica."
        yield RuleResult(
            message, location_of(later.position), [reason], fix=_SKIPPED_STEP_FIX, suspect_ranks=sorted(idle)
        )


def find(recording: Recording) -> Iterator[RuleResult]:
    for divergence in find_divergences(recording):
        if divergence.cause == "fewer_steps":
            yield _report_skipped_step(divergence)
        elif divergence.cause in ("weights", "state"):
            yield _report_change_outside_step(divergence)
    yield from _find_ranks_that_never_step(recording)


RULE = Rule(
    kind="silent",
    title="The weights or the optimizer state were changed on only some ranks",
    fix="Make the same change on every rank, or make it on one rank and broadcast the result.",
    checks="parameters across ranks",
    needs=required_evidence.REPLICAS,
    supersedes=("parameters_differ", "hyperparameters_differ"),
    cases=("resume_on_one_rank",),
    example="""\
state_differs_before_step at train.py:14
  The parameters of ranks 0 and 1 differ after step 1.
  Parameters that differ: weight, bias
  They differ by up to 0.78, and their largest absolute value is 0.47.
  The weights already differed before that step.
  Of these two ranks, only rank 0 called load_state_dict.
  Case: resume_on_one_rank
  Fix: ...""",
)
