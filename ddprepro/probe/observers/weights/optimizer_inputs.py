"""What went into a sampled step: the weights and the optimizer's state before it, the gradients, and the settings."""

from __future__ import annotations

import sys
import zlib
from typing import Any

from ... import safe_introspection
from ...checksums import is_plain, packed_checksums, sum_of_bits
from ...protocol import StepInputs
from ...topics import Topic
from .. import step_counters
from ..collectives import user_collectives
from ..training import deferred_reads
from ..training import object_origins
from ..training.trained_models import Model
from . import fsdp_grad_clipping, gradient_sync, hyperparameters, load_state_dict

TOPIC = Topic.OPTIMIZER_INPUTS


def note_state(model: Model, optimizer: Any, parameters: list[Any]) -> None:
    """The checksums wait on their device until after the step."""
    numbers: dict[str, int] = {}
    tensors: list[tuple[str, Any]] = []
    for parameter in parameters:
        own = safe_introspection.attribute(optimizer, "state", {}).get(parameter)
        for key, value in own.items() if type(own) is dict else ():
            if type(value) in (int, float, bool):
                numbers[str(key)] = numbers.get(str(key), 0) + zlib.crc32(repr(value).encode())
            elif is_plain(value):
                tensors.append((str(key), sum_of_bits(value)))
    object_origins.notes_on(model)["before"] = model.steps + 1, list(map(sum_of_bits, parameters)), numbers, tensors


def _gradient_checksum(parameter: Any) -> Any | None:
    gradient = parameter.grad
    if type(gradient) is sys.modules["torch"].Tensor and gradient.is_sparse:
        gradient = gradient._values()
    return sum_of_bits(gradient) if is_plain(gradient) else None


def request(model: Model, optimizer: Any, parameters: list[Any]) -> StepInputs:
    """Its checksums are filled in when the device is read. Gradients are taken now, since a closure may make them."""
    notes = object_origins.notes_on(model)
    inputs = StepInputs("", hyperparameters.of(optimizer), rates=model.rates, reductions=step_counters.now.reductions)
    inputs.is_reduced, inputs.exchanges = (
        gradient_sync.is_plain_average(model),
        user_collectives.take(model, parameters),
    )
    inputs.crosses, inputs.transfers = (
        user_collectives.could_see_other_ranks(parameters),
        user_collectives.seen.transfers,
    )
    inputs.loaded_weights, inputs.loaded_state = load_state_dict.take(model, optimizer)
    inputs.shares_weights = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    fsdp_grad_clipping.request(model, inputs)
    versions = sum(parameter._version for parameter in parameters)
    inputs.writes, notes["versions"] = versions - notes.get("versions", versions), versions

    step, before, state, of_state = notes.pop("before", (0, [], {}, []))
    if step != model.steps or len(before) != len(parameters):
        before, state, of_state = [], {}, []
    trained = {id(parameter) for group in safe_introspection.param_groups(optimizer) for parameter in group["params"]}
    checksums = [_gradient_checksum(parameter) if id(parameter) in trained else None for parameter in parameters]
    gradients = [checksum for checksum in checksums if checksum is not None]

    def receive(answers: list[list[int]]) -> None:
        rest = iter(answers)
        inputs.before = packed_checksums([next(rest) for _ in before])
        if gradients:
            inputs.gradients = packed_checksums([[0] if one is None else next(rest) for one in checksums])
        for (key, _), (checksum,) in zip(of_state, rest):
            state[key] = state.get(key, 0) + checksum
        inputs.state = {key: checksum % 2**32 for key, checksum in state.items()}

    deferred_reads.request((__name__, model), [*before, *gradients, *(checksum for _, checksum in of_state)], receive)
    return inputs
