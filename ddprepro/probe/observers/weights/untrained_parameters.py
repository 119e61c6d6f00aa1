"""Finds an optimizer that holds other parameters than the model's, as when they were replaced after it was built."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

from ...checksums import is_readable, local_shard, sum_of_bits
from ...event_log import log_measurement
from ...protocol import ModelKind, UntrainedParameters
from ...safe_introspection import attribute, named_parameters, optimizer_parameters
from ..training import (
    checked_steps,
    deferred_reads,
    object_origins,
    pipeline_stages,
    trained_models,
    unwrapped_parameters,
)
from ..training.object_origins import ObjectMap
from ..training.trained_models import TrainedModel

_MAX_NAMES = 16
# By optimizer, the checksums of the parameters that have been untrained in all its checked steps.
_untrained: ObjectMap[dict[str, int]] = ObjectMap()


def _model_parameters() -> dict[int, tuple[str, Any, ModelKind]]:
    """Return the parameters of the wrapped models and of the modules in the user's variables, by their id."""
    found: dict[int, tuple[str, Any, ModelKind]] = {}
    for model in list(trained_models.wrapped_models.values()):
        found.update({id(each): (name, each, model.model_id.kind) for name, each in model.parameters().items()})
    stages = {f"stage {stage.stage_index}": stage.submod for stage in list(pipeline_stages.state.stages.values())}
    for variable, module in {**unwrapped_parameters.user_modules(), **stages}.items():
        for name, parameter in named_parameters(module).items():
            found.setdefault(id(parameter), (f"{variable}.{name}", parameter, "loose"))
    return found


def _shapes(parameters: list[Any]) -> Counter[tuple[int, ...]]:
    """Count the parameters' shapes. FSDP1's flat parameter stands for those that it was made from."""
    return Counter(tuple(shape) for each in parameters for shape in attribute(each, "_shapes", [each.shape]))


def _has_gradient(parameter: Any) -> bool:
    return parameter.is_leaf and parameter.grad is not None


def _describe(model: TrainedModel, optimizer: Any) -> tuple[UntrainedParameters, dict[str, Any]]:
    """Return the event for this step, and the parameters that have a gradient but are in no optimizer."""
    trainable = [parameter for parameter in optimizer_parameters(optimizer) if parameter.requires_grad]
    idle = [parameter for parameter in trainable if not _has_gradient(parameter)]
    known = _model_parameters() if idle else {}
    held = {id(each) for other in list(trained_models.live_optimizers.values()) for each in optimizer_parameters(other)}
    outside = [entry for key, entry in known.items() if key not in held]
    shapes = _shapes([parameter for _, parameter, _ in outside])
    # A module may have a part that gets no gradient. But the whole optimizer may also hold another copy of the model.
    if len(idle) < len(trainable) or _shapes(idle) - shapes:
        idle = [parameter for parameter in idle if id(parameter) not in known]
    missed = [entry for entry in outside if idle and _has_gradient(entry[1])]
    parameters = {name: parameter for name, parameter, _ in missed if is_readable(local_shard(parameter))}
    shapes_match = not _shapes(idle) - shapes
    owner, line = missed[0][2] if missed else "loose", object_origins.created_at.get(optimizer)
    event = UntrainedParameters(
        model.model_id, model.steps, len(idle), len(trainable), [], 0, shapes_match, owner, line
    )
    return event, parameters


def _after_checked_step(model: TrainedModel, optimizer: Any) -> None:
    if _untrained.get(optimizer) == {} or model.model_id.kind == "deepspeed":
        return
    event, parameters = _describe(model, optimizer)
    if not parameters and _untrained.get(optimizer) is None:
        _untrained.set(optimizer, {})
        return

    def receive(values: list[list[int]]) -> None:
        checksums = {name: checksum for name, (checksum,) in zip(parameters, values)}
        earlier = _untrained.get(optimizer) or checksums
        unchanged = {name: checksum for name, checksum in checksums.items() if earlier.get(name) == checksum}
        _untrained.set(optimizer, unchanged)
        log_measurement(dataclasses.replace(event, names=list(unchanged)[:_MAX_NAMES], count=len(unchanged)))

    checksums = [sum_of_bits(local_shard(parameter)) for parameter in parameters.values()]
    deferred_reads.request((__name__, id(optimizer)), checksums, receive)


def install() -> None:
    checked_steps.after_checked_step.add(_after_checked_step)
