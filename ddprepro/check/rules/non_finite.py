"""A NaN on one rank spreads to every rank when the gradients are averaged.

The finding names the rank and the step where the NaN or infinity first appeared, and the earliest tensor that contained
it. ddprepro checks every loss, or only the first 4,096 if a step takes less than 2 ms. At checked steps it also checks
the model's inputs and, from torch 2.14, the gradients before DDP reduces them. A step that GradScaler skips leaves the
weights finite, so it is not reported. On a GPU, the losses are read at the next checked step, or when the job ends.

ddprepro cannot see why the value appeared, so it suggests no fix. If it appeared on one rank, look at that rank's
batch. If it appeared on all ranks at once, look at the learning rate and the initial weights. If you skip such a batch,
skip it on every rank; see `skipped_batch`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ddprepro.check import required_evidence
from ddprepro.check.replicas.group_by_model import first_job_events, model_key
from ddprepro.check.replicas.weight_diff import layouts_by_number, parameter_names, unpack
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import (
    Frame,
    ModelId,
    NonFinite,
    NonFiniteParameter,
    ProcessGroupInitialized,
    WeightChecksums,
)
from ddprepro.text import format_ranks, join_with_limit

_TENSOR_DESCRIPTIONS = {  # in the order in which a step computes them
    "input": "an input of the model",
    "loss": "the loss",
    "gradient": "the gradients before they were reduced, although the loss was finite",
}


@dataclass(frozen=True)
class _NonFiniteWeights:
    """Weights that held NaN or infinity after a step."""

    model: ModelId
    step: int
    position: Frame | None
    names: list[str]
    last_finite_step: int  # the previous checked step
    has_every_name: bool = True


def _first_at_a_checked_step(recording: Recording) -> _NonFiniteWeights | None:
    layouts = layouts_by_number(recording)
    all_weights = [logged.event for _, logged in first_job_events(recording, WeightChecksums)]
    initial_sums: dict[tuple[str, int], dict[str, float]] = {}
    for weights in sorted(all_weights, key=lambda weights: weights.step):
        if weights.layout not in layouts or (weights.step > 1 and math.isfinite(sum(unpack("f", weights.sums)))):
            continue
        model = model_key(weights)
        sums = dict(zip(parameter_names(layouts[weights.layout]), unpack("f", weights.sums), strict=True))
        # An infinity that is there from the first step, and does not change, is a mask.
        initial = initial_sums.setdefault((model, weights.ddp.rank), {})
        initial.update(sums if weights.step == 1 else {})
        if names := [name for name, total in sums.items() if not math.isfinite(total) and total != initial.get(name)]:
            earlier = [other.step for other in all_weights if model_key(other) == model and other.step < weights.step]
            return _NonFiniteWeights(weights.ddp, weights.step, weights.position, names, max(earlier, default=0))
    return None


def _first_non_finite_weights(recording: Recording) -> _NonFiniteWeights | None:
    """Return the first weights with NaN or infinity. Between checked steps, only one parameter may have been read."""
    checked = _first_at_a_checked_step(recording)
    events = [logged.event for _, logged in first_job_events(recording, NonFiniteParameter)]
    first = min(events, key=lambda event: (event.step, event.ddp.rank), default=None)
    if not first or (checked and checked.step <= first.step):
        return checked
    all_weights = [logged.event for _, logged in first_job_events(recording, WeightChecksums)]
    earlier = [other.step for other in all_weights if model_key(other) == model_key(first) and other.step < first.step]
    return _NonFiniteWeights(first.ddp, first.step, first.position, [first.name], max(earlier, default=0), False)


def _first_non_finite_tensors(recording: Recording, last_finite_step: int, last_step: int) -> list[NonFinite]:
    """Return the ranks' events for the earliest tensor that was not finite after `last_finite_step`.

    Inputs are ignored if a non-finite input ever left the loss and gradients finite, because it is then a mask.
    """
    events = [logged.event for _, logged in first_job_events(recording, NonFinite) if logged.event.step <= last_step]
    outputs = [event for event in events if event.what != "input"]
    first_step = min((event.step for event in outputs if event.step > last_finite_step), default=None)
    affected = {(event.step, event.ddp.rank) for event in outputs if event.step == first_step}
    if any(event.what == "input" and (event.step, event.ddp.rank) not in affected for event in events):
        events = outputs
    for tensor in _TENSOR_DESCRIPTIONS:
        if sources := [event for event in events if event.step == first_step and event.what == tensor]:
            return sources
    return []


def find(recording: Recording) -> Iterator[RuleResult]:
    if not (weights := _first_non_finite_weights(recording)):
        return
    evidence = [f"Parameters that are not finite: {join_with_limit(weights.names)}"]
    if not weights.has_every_name:
        evidence[0] += ". The other parameters were not read at this step."
    position, last_finite, suspects = weights.position, weights.last_finite_step, []
    sources = _first_non_finite_tensors(recording, last_finite, weights.step)
    world_size = max(event.world_size for event in recording.events_of(ProcessGroupInitialized))
    is_everywhere = set(weights.model.group or range(world_size)) <= {source.ddp.rank for source in sources}
    if sources and is_everywhere and sources[0].step > last_finite + 1:
        # A non-finite gradient in an unchecked step could have reached the weights first, and so every rank's loss.
        everywhere = f"By step {sources[0].step}, NaN or infinity had reached every rank."
        evidence.append(f"They were finite after step {last_finite}. {everywhere}")
    elif sources:
        ranks = format_ranks(source.ddp.rank for source in sources)
        suspects = [source.ddp.rank for source in sources] if not is_everywhere else []
        tensor = _TENSOR_DESCRIPTIONS[sources[0].what]
        evidence.append(f"NaN or infinity first appeared on {ranks} in step {sources[0].step}, in {tensor}.")
        position = sources[0].position or position
    elif last_finite:
        evidence.append(f"They were finite after step {last_finite}. No non-finite loss was recorded after that step.")
    message = f"After step {weights.step}, the weights were found to hold NaN or infinity."
    yield RuleResult(message, location_of(position), evidence, suspect_ranks=suspects)


RULE = Rule(
    kind="silent",
    title="The weights contain NaN or infinity",
    checks="non-finite values",
    needs=required_evidence.LOSSES_AND_PARAMETERS,
    example="""\
non_finite at train.py:11
  After step 3, the weights were found to hold NaN or infinity.
  Parameters that are not finite: weight, bias
  NaN or infinity first appeared on rank 1 in step 3, in an input of the model.""",
)
