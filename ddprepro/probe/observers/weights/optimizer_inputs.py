"""Takes checksums of what goes into a checked step: the weights, the optimizer's state and the gradients."""

from __future__ import annotations

import dataclasses
import sys
import zlib
from typing import Any, NamedTuple

from ...checksums import is_readable, local_shard, packed_checksums, sum_of_bits
from ...protocol import StepInputs
from ...safe_introspection import attribute, optimizer_parameters
from .. import step_counters
from ..collectives import user_collectives
from ..training import deferred_reads, meshes
from ..training.object_origins import ObjectMap
from ..training.trained_models import TrainedModel
from . import fsdp_grad_clipping, gradient_sync, hyperparameters, load_state_dict


class _BeforeStep(NamedTuple):
    """Checksums from before a step. Those of tensors stay on their device until after the step."""

    step: int
    weights: list[Any]
    state_numbers: dict[str, int]
    state_tensors: list[tuple[str, Any]]


_before_step: ObjectMap[dict[meshes.Replicas, _BeforeStep]] = ObjectMap()  # by model
_version_sums: ObjectMap[int] = ObjectMap()  # by model


def _checksum_if_comparable(tensor: Any, parameter: Any) -> Any | None:
    """Return the checksum of a parameter's gradient or state, unless its replicas rightly hold different values.

    That is so for a DTensor with other placements than the parameter's, such as a gradient that is still `Partial()`.
    """
    if meshes.placements_of(tensor) not in ((), meshes.placements_of(parameter)):
        return None
    values = local_shard(tensor)
    if type(values) is sys.modules["torch"].Tensor and values.is_sparse:
        values = values._values()
    return sum_of_bits(values) if is_readable(values) else None


def checksum_before_step(model: TrainedModel, replicas: meshes.Replicas, optimizer: Any, parameters: list[Any]) -> None:
    numbers: dict[str, int] = {}
    tensors = []
    for parameter in parameters:
        state = attribute(optimizer, "state", {}).get(parameter)
        for key, value in state.items() if type(state) is dict else ():
            if type(value) in (int, float, bool):
                numbers[str(key)] = numbers.get(str(key), 0) + zlib.crc32(repr(value).encode())
            elif (checksum := _checksum_if_comparable(value, parameter)) is not None:
                tensors.append((str(key), checksum))
    weights = [sum_of_bits(local_shard(parameter)) for parameter in parameters]
    _before_step.setdefault(model, {})[replicas] = _BeforeStep(model.steps + 1, weights, numbers, tensors)


def describe_step(model: TrainedModel, optimizer: Any, parameters: list[Any]) -> StepInputs:
    """Return the facts about the step that has just run, apart from the checksums."""
    version_sum = sum(parameter._version for parameter in parameters)
    previous_sum = _version_sums.replace(model, version_sum)
    inputs = StepInputs(
        "",
        hyperparameters.current_values(optimizer),
        rates=model.learning_rate_sum,
        reductions=step_counters.state.reductions,
        is_reduced=gradient_sync.is_plain_average(model),
        shares_weights=any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__),
        crosses=user_collectives.may_see_other_ranks(parameters),
        transfers=user_collectives.state.has_point_to_point,
        writes=0 if previous_sum is None else version_sum - previous_sum,
        exchanges=user_collectives.take_weight_collectives(model, list(map(local_shard, parameters))),
        loaded_weights=load_state_dict.loaded_at.replace(model, None),
        loaded_state=load_state_dict.loaded_at.replace(optimizer, None),
    )
    fsdp_grad_clipping.request_factor(model, inputs)
    return inputs


def request_checksums(
    model: TrainedModel, replicas: meshes.Replicas, optimizer: Any, parameters: list[Any], step: StepInputs
) -> StepInputs:
    """Return a copy of the step's inputs, which gets these parameters' checksums when the device is read.

    The gradients are read after the step, because a closure may compute them inside it.
    """
    inputs = dataclasses.replace(step)
    before = _before_step.setdefault(model, {}).pop(replicas, None)
    if len(replicas.ranks) == 1:
        return inputs
    if not before or before.step != model.steps or len(before.weights) != len(parameters):
        before = _BeforeStep(model.steps, [], {}, [])
    _, weights, state, state_tensors = before
    trained = set(map(id, optimizer_parameters(optimizer)))
    checksums = [_checksum_if_comparable(each.grad, each) if id(each) in trained else None for each in parameters]
    gradients = [checksum for checksum in checksums if checksum is not None]

    def receive(values: list[list[int]]) -> None:
        remaining = iter(values)
        inputs.before = packed_checksums([next(remaining) for _ in weights])
        if gradients:
            inputs.gradients = packed_checksums([[0] if entry is None else next(remaining) for entry in checksums])
        for (key, _), (checksum,) in zip(state_tensors, remaining):
            state[key] = state.get(key, 0) + checksum
        inputs.state = {key: checksum % 2**32 for key, checksum in state.items()}

    tensors = [*weights, *gradients, *(entry for _, entry in state_tensors)]
    deferred_reads.request((__name__, model, replicas), tensors, receive)
    return inputs
