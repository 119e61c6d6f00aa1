"""Records checksums and a few values of the parameters after each checked step, for the harness to compare."""

from __future__ import annotations

import sys
import weakref
import zlib
from typing import Any

from ... import patch_table, stack_frames
from ...checksums import float_bits, has_data, is_plain_tensor, local_shard, pack_base64, packed_checksums, sum_of_bits
from ...error_topics import Topic
from ...event_log import emit_once, log_measurement, publish, with_pid_and_time
from ...probe_state import probe_state
from ...protocol import (
    ModuleOrigins,
    NotChecked,
    ParameterLayout,
    StepInputs,
    UnreducedStep,
    WeightChecksums,
    values_kept,
)
from ...safe_introspection import attribute, function_name
from ..training import checked_steps, deferred_reads, meshes, module_origins
from ..training.trained_models import TrainedModel
from . import gradient_sync, optimizer_inputs

_MAX_CREATION_LINES = 64


class _State:
    def __init__(self) -> None:
        self.has_model_averager = False
        self.logged_layouts: set[int] = set()
        # Two are kept for each layout, because a rank may be one checked step ahead of the others when the job ends.
        self.latest: weakref.WeakKeyDictionary[TrainedModel, dict[int, list[object]]] = weakref.WeakKeyDictionary()


_state = probe_state.section(_State)


def _why_replicas_may_differ(model: TrainedModel) -> str | None:
    ddp = model.ddp()
    if getattr(attribute(ddp, "_join_config"), "enable", False):
        return "The replicas were not compared, because DDP's join() lets ranks take different numbers of steps."
    hook_names = [function_name(hook).rpartition(".")[2] for hook, _ in attribute(ddp, "_comm_hooks", ())]
    if _state.has_model_averager or any("post_localSGD" in name for name in hook_names):
        return "The replicas were not compared, because local SGD lets them differ."
    return None


def _readable_parameters(model: TrainedModel) -> dict[str, Any]:
    ignored, readable = attribute(model.ddp(), "parameters_to_ignore", ()), {}
    for name, parameter in model.parameters().items():
        values = local_shard(parameter)
        if name in ignored or not is_plain_tensor(values):
            continue
        if has_data(values):
            readable[name] = parameter
        else:
            emit_once(NotChecked(Topic.PARAMETERS, "Some parameters were not read, because their storage is freed."))
    return readable


def _log_layout(model: TrainedModel, parameters: dict[str, Any], replicas: meshes.Replicas) -> ParameterLayout | None:
    """Return the names and sizes of the parameters, and log them once. Return None if the log is full."""
    torch, reason = sys.modules["torch"], _why_replicas_may_differ(model)
    if reason:
        emit_once(NotChecked(Topic.PARAMETERS, reason))
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    late: list[str] = []
    if info := model.ddp_info:
        in_ddp = {name for name in info.synchronised_names if id(parameters.get(name)) in info.parameter_ids}
        late = sorted(trained - in_ddp)
    sizes = [local_shard(parameter).numel() for parameter in parameters.values()]
    layout = ParameterLayout(0, "\n".join(parameters), "\n".join(late), sizes)
    dtypes = {parameters[name].dtype for name in trained if parameters[name].is_floating_point()}
    layout.epsilon = max([layout.epsilon, *(torch.finfo(dtype).eps for dtype in dtypes)])
    layout.may_differ = bool(reason)
    layout.replicas = [] if replicas.ranks == model.ranks else list(replicas.ranks)
    layout.is_broadcast = bool(model.ddp_info and model.ddp_info.broadcasts and replicas.source == "wrapper")
    layout.is_undeclared = replicas.source == "undeclared"
    if model.unwrapped:
        layout.matrices = [index for index, parameter in enumerate(parameters.values()) if parameter.dim() > 1]
        layout.is_copy = model.unwrapped.is_deep_copy
        layout.made_at = [model.unwrapped.created_at[name] for name in parameters][:_MAX_CREATION_LINES]
    layout.number = zlib.crc32(repr(layout).encode())
    if layout.number in _state.logged_layouts or log_measurement(layout):
        _state.logged_layouts.add(layout.number)
        return layout
    return None


def _sum_and_values(parameter: Any, count: int) -> Any:
    """Return the parameter's sum and `count` evenly spaced values, as the bits of floats, on the same device."""
    torch, values = sys.modules["torch"], parameter.detach()
    if not values.is_floating_point() or values.element_size() == 1:
        return torch.zeros(1 + count, dtype=torch.int32, device=values.device)
    floats = values.sum(dtype=torch.float32 if values.element_size() == 2 else None).reshape(1).float()
    if count:
        indices = torch.arange(count, device=values.device) * (values.numel() // count)
        floats = torch.cat([floats, values.reshape(-1)[indices].float()])
    return float_bits(floats)


def _store(model: TrainedModel, event: WeightChecksums) -> None:
    """Log the steps of the exponential schedule and the requested ones. Of the others, keep only the last two."""
    is_periodic = event.step % checked_steps.MAX_INTERVAL == 0
    if (is_periodic and not checked_steps.is_scheduled(event.step)) or not log_measurement(event):
        by_layout = _state.latest.setdefault(model, {})
        by_layout[event.layout] = [*by_layout.get(event.layout, [])[-1:], with_pid_and_time(event)]
        publish("latest", [line for each in _state.latest.values() for lines in each.values() for line in lines])


def _before_checked_step(model: TrainedModel, optimizer: Any) -> None:
    parameters = _readable_parameters(model)
    for replicas, names in model.parameters_by_replicas(parameters).items():
        if len(replicas.ranks) > 1:
            optimizer_inputs.checksum_before_step(model, replicas, optimizer, [parameters[name] for name in names])


def _request_checksums(model: TrainedModel, layout: ParameterLayout, parameters: list[Any], inputs: StepInputs) -> None:
    position = stack_frames.user_frame()
    event = WeightChecksums(model.model_id, model.steps, layout.number, "", "", "", position, model.created_at)
    event.inputs = inputs
    reason, reason_at = model.sync.unreduced_reason, gradient_sync.line_of_cause(model.sync)

    def receive(values: list[list[int]]) -> None:
        checksums, floats = values[: len(parameters)], values[len(parameters) :]
        event.checksums = packed_checksums(checksums)
        event.sums = pack_base64("i", [row[0] for row in floats])
        event.values = pack_base64("i", [value for row in floats for value in row[1:]])
        if reason and inputs.gradients:
            event.unreduced = UnreducedStep(reason, zlib.crc32(inputs.gradients.encode()), reason_at)
        _store(model, event)

    shards = list(map(local_shard, parameters))
    floats = map(_sum_and_values, shards, values_kept(layout.sizes))
    deferred_reads.request((model, layout.number), [*map(sum_of_bits, shards), *floats], receive)


def _after_checked_step(model: TrainedModel, optimizer: Any) -> None:
    by_name = _readable_parameters(model)
    if not by_name:
        return
    gradient_sync.check_for_unused_parameters(model, optimizer)
    shared_inputs = optimizer_inputs.describe_step(model, optimizer, list(by_name.values()))
    has_unsynchronized_replicas = False
    for replicas, names in model.parameters_by_replicas(by_name).items():
        if layout := _log_layout(model, {name: by_name[name] for name in names}, replicas):
            parameters = [by_name[name] for name in names]
            # Receivers are called in the order of the requests, so `inputs` is complete before the event is stored.
            inputs = optimizer_inputs.request_checksums(model, replicas, optimizer, parameters, shared_inputs)
            _request_checksums(model, layout, parameters, inputs)
            has_unsynchronized_replicas |= len(replicas.ranks) > 1 and not layout.is_broadcast
    if model.steps == 1 and has_unsynchronized_replicas:
        log_measurement(ModuleOrigins(model.model_id, module_origins.origins_of(model.root_modules())))


def _after_model_averager_init(*_: Any, **__: Any) -> None:
    _state.has_model_averager = True


def install() -> None:
    checked_steps.before_checked_step.add(_before_checked_step)
    checked_steps.after_checked_step.add(_after_checked_step)
    patch_table.MODEL_AVERAGER_INIT.observe(after=_after_model_averager_init)
