"""Checksums and a few values of the parameters after a sampled step, with its inputs, for the harness to compare."""

from __future__ import annotations

import sys
import weakref
import zlib
from types import FunctionType
from typing import Any

from ... import safe_introspection, stack_frames
from ...checksums import has_data, is_of_plain_kind, local_part, packed, packed_checksums, sum_of_bits
from ...event_log import emit_once, measure, publish, stamped
from ...patching import observe, when_imported
from ...protocol import NotChecked, ParameterLayout, UnreducedStep, WeightChecksums, values_kept
from ...topics import Topic
from ..training import deferred_reads
from ..training import checked_steps
from ..training.trained_models import Model
from . import gradient_sync, optimizer_inputs

TOPIC = Topic.PARAMETERS
_MAX_ORIGINS = 64
_has_averager = False
_logged_layouts: set[int] = set()
# Two for each model, since a rank may be one sample ahead of its peers when the job ends.
_latest: weakref.WeakKeyDictionary[Model, list[object]] = weakref.WeakKeyDictionary()


def _why_ranks_may_differ(model: Model) -> str | None:
    ddp = model.ddp()
    if getattr(safe_introspection.attribute(ddp, "_join_config"), "enable", False):
        return "join() lets ranks take different numbers of steps"
    hooks = safe_introspection.attribute(ddp, "_comm_hooks", ())
    if _has_averager or any(type(hook) is FunctionType and "post_localSGD" in hook.__name__ for hook, _ in hooks):
        return "local SGD lets ranks differ"
    return None


def _readable(model: Model) -> dict[str, Any]:
    ignored, readable = safe_introspection.attribute(model.ddp(), "parameters_to_ignore", ()), {}
    for name, parameter in model.parameters().items():
        values = local_part(parameter) if model.identity.kind == "fsdp" else parameter
        if name in ignored or not is_of_plain_kind(values):
            continue
        if has_data(values):
            readable[name] = parameter
        else:
            emit_once(NotChecked(TOPIC, "an optimizer holds some whose storage is freed, so they have no values"))
    return readable


def _log_layout(model: Model, parameters: dict[str, Any]) -> ParameterLayout | None:
    """The names are logged once. None if there was no room."""
    torch, reason = sys.modules["torch"], _why_ranks_may_differ(model)
    if reason:
        emit_once(NotChecked(TOPIC, reason))
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    late: list[str] = []
    if model.wrapper:
        known = {name for name in model.wrapper.synchronised if id(parameters.get(name)) in model.wrapper.parameter_ids}
        late = sorted(trained - known)
    sizes = [local_part(parameter).numel() for parameter in parameters.values()]
    layout = ParameterLayout(0, "\n".join(parameters), "\n".join(late), sizes)
    dtypes = {parameters[name].dtype for name in trained if parameters[name].is_floating_point()}
    layout.epsilon = max([layout.epsilon, *(torch.finfo(dtype).eps for dtype in dtypes)])
    layout.may_differ = bool(reason) or model.identity.kind == "fsdp"
    if model.loose:
        layout.matrices = [place for place, parameter in enumerate(parameters.values()) if parameter.dim() > 1]
        layout.is_copy = model.loose.is_copy
        layout.made_at = [model.loose.made_at[name] for name in parameters][:_MAX_ORIGINS]
    layout.number = zlib.crc32(repr(layout).encode())
    if layout.number in _logged_layouts or measure(layout):
        _logged_layouts.add(layout.number)
        return layout
    return None


def _sum_and_values(parameter: Any, count: int) -> Any:
    """The bits of floats, left on the parameter's device: its sum, then `count` evenly spaced values."""
    torch, values = sys.modules["torch"], parameter.detach()
    if not values.is_floating_point() or values.element_size() == 1:
        return torch.zeros(1 + count, dtype=torch.int32, device=values.device)
    floats = values.sum(dtype=torch.float32 if values.element_size() == 2 else None).reshape(1).float()
    if count:
        places = torch.arange(count, device=values.device) * (values.numel() // count)
        floats = torch.cat([floats, values.reshape(-1)[places].float()])
    if torch.__version__.startswith(("1.6.", "1.7.")):  # no view of another dtype
        return torch.from_numpy(floats.cpu().numpy().view("int32"))
    return floats.view(torch.int32)


def _store(model: Model, weights: WeightChecksums, is_extra: bool) -> None:
    # Of the samples between the doublings' own, and of those that a full log refuses, only the latest are kept.
    if (weights.step % checked_steps.stride_at(weights.step) and not is_extra) or not measure(weights):
        _latest[model] = [*_latest.get(model, [])[-1:], stamped(weights)]
        publish("latest", [line for lines in _latest.values() for line in lines])


def _before_sample(model: Model, optimizer: Any) -> None:
    if model.identity.kind != "fsdp":
        optimizer_inputs.note_state(model, optimizer, list(_readable(model).values()))


def _sample(model: Model, optimizer: Any) -> None:
    named = _readable(model)
    layout = _log_layout(model, named) if named else None
    if not layout:
        return
    gradient_sync.note_unused(model, optimizer)
    parameters, reduction = list(named.values()), model.reduction
    weights = WeightChecksums(
        model.identity, model.steps, layout.number, "", "", "", stack_frames.user_position(), model.position
    )
    why_not, why_at = reduction.why_not, gradient_sync.position_of(reduction)
    is_extra = bool(model.steps % checked_steps.LONGEST_STRIDE)
    # It is answered first, since it is asked first.
    weights.inputs = inputs = optimizer_inputs.request(model, optimizer, parameters)

    def receive(answers: list[list[int]]) -> None:
        checksums, floats = answers[: len(parameters)], answers[len(parameters) :]
        weights.checksums = packed_checksums(checksums)
        weights.sums = packed("i", [own[0] for own in floats])
        weights.values = packed("i", [value for own in floats for value in own[1:]])
        if why_not and inputs.gradients:
            weights.unreduced = UnreducedStep(why_not, zlib.crc32(inputs.gradients.encode()), why_at)
        _store(model, weights, is_extra)

    parts = list(map(local_part, parameters))
    floats = map(_sum_and_values, parts, values_kept(layout.sizes))
    deferred_reads.request(model, [*map(sum_of_bits, parts), *floats], receive)


def _made_averager(*_: Any, **__: Any) -> None:
    global _has_averager
    _has_averager = True


def install() -> None:
    checked_steps.before_sample_observers.append(_before_sample)
    checked_steps.sample_observers.append(_sample)
    when_imported(
        "torch.distributed.algorithms.model_averaging.averagers",
        lambda m: observe(m.ModelAverager, "__init__", after=_made_averager),
    )
