"""Finds the models that each optimizer trains: the module in a data-parallel wrapper, or unwrapped parameters."""

from __future__ import annotations

import os
import sys
import weakref
import zlib
from typing import Any, Callable, NamedTuple

from ... import ddp_registry, hide_from_modes, patch_table, stack_frames, training_events
from ...checksums import local_shard
from ...error_topics import Topic
from ...event_log import emit_once, log_measurement
from ...probe_state import probe_state
from ...protocol import Frame, ModelId, ModelKind, NotChecked, ParametersRecreated, UnreducedReason
from ...safe_introspection import identity, named_parameters, optimizer_parameters, wrapped_module
from . import meshes, object_origins, pipeline_stages
from .unwrapped_parameters import UnwrappedParameters, possible_replicas

_MAX_UNWRAPPED_MODELS = 8
_MAX_EXTRA_CHECKS = 4  # for each reason


class GradientSync:
    """What the `gradient_sync` observer knows about a DDP's forward passes."""

    has_had_forward = False
    is_sync_enabled: bool | None = None  # at the latest forward pass, or None if there was none since the last step
    backwards_at_forward = 0
    no_sync_at: Frame | None = None
    unreduced_reason: UnreducedReason | None = None  # at the latest step


class Wrapper(NamedTuple):
    """How DDP, FSDP or DeepSpeed distributes a model."""

    ranks: meshes.Ranks  # Their gradients are averaged, so they should see different data.
    replicas: meshes.Ranks  # They hold the same values of every parameter, whatever its placements.
    parameters: Callable[[Any], dict[str, Any]]  # It is given the model's owner.


class TrainedModel:
    """A model on this rank. Its owner is the wrapper, FSDP2's root module, or the optimizer of unwrapped parameters."""

    def __init__(self, model_id: ModelId, created_at: Frame | None, owner: Any, wrapper: Wrapper | None = None) -> None:
        self.wrapper = wrapper
        self.ranks = tuple(model_id.group or range(sys.modules[patch_table.C10D].get_world_size()))
        self.model_id, self.created_at, self.owner = model_id, created_at, weakref.ref(owner)
        self.steps = 0
        self.next_checked_step = 1
        self.is_check_due = True  # The model's next step is a checked step.
        self.steps_at_last_forward = -1
        self.sync = GradientSync()
        self.has_shard_copies = False  # An optimizer trains copies of its FSDP shards.
        self.learning_rate_sum = 0.0
        self.ddp_info: ddp_registry.DdpInfo | None = None
        self.unwrapped: UnwrappedParameters | None = None
        self._extra_checks: dict[str, int] = {}

    def ddp(self) -> Any | None:
        return self.owner() if self.ddp_info else None

    def parameters(self) -> dict[str, Any]:
        owner = self.owner()
        if owner is None:
            return {}
        if self.unwrapped:
            trained = {id(parameter): parameter for parameter in optimizer_parameters(owner)}
            return {name: trained[key] for key, name in self.unwrapped.names.items() if key in trained}
        return self.wrapper.parameters(owner) if self.wrapper else {}

    def parameters_by_replicas(self, parameters: dict[str, Any]) -> dict[meshes.Replicas, list[str]]:
        """Return the names of the parameters for each set of ranks that should hold equal values of them."""
        replicas = self.ranks
        peers: meshes.Ranks = ()
        if self.wrapper:
            candidates = [mesh.model_parallel_ranks(self.ranks) for mesh in meshes.meshes_of(parameters.values())]
            replicas, peers = self.wrapper.replicas, max(candidates, key=len, default=())
        elif self.model_id.kind == "dtensor":
            replicas, peers = (), self.ranks
        names: dict[meshes.Replicas, list[str]] = {}
        for name, parameter in parameters.items():
            for each in meshes.replicas_of(parameter, replicas, peers) or [meshes.Replicas((self.model_id.rank,), "")]:
                names.setdefault(each, []).append(name)
        return names

    def root_modules(self) -> dict[str, Any]:
        """Return the outermost modules, by the prefix of their parameters' names."""
        if self.unwrapped:
            return {name: module() for name, module in self.unwrapped.modules.items() if module() is not None}
        owner = self.owner()
        if owner is None:
            return {}
        return {"": wrapped_module(owner) if self.model_id.kind in ("ddp", "deepspeed") else owner}

    def request_check(self, reason: str) -> None:
        """Make the next step a checked step, because something unusual has happened."""
        count = self._extra_checks.get(reason, 0)
        if count < _MAX_EXTRA_CHECKS and not self.is_check_due:
            self._extra_checks[reason] = count + 1
            self.is_check_due = training_events.state.needs_before_step = True


wrapped_models: dict[int, TrainedModel] = probe_state.container(dict)  # by the owner's identity, while it lives
# By its number, each unwrapped model and the steps that the other models had taken at its first step.
_unwrapped_models: dict[int, tuple[TrainedModel, dict[TrainedModel, int]]] = probe_state.container(dict)
_recreated_numbers: set[int] = probe_state.container(set)
_models_by_optimizer: dict[int, list[TrainedModel]] = probe_state.container(dict)
_optimizers_without_steps: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
live_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_model_id(kind: ModelKind, number: int, ranks: meshes.Ranks) -> ModelId:
    has_every_rank = len(ranks) == sys.modules[patch_table.C10D].get_world_size()
    return ModelId(number, meshes.own_rank(), [] if has_every_rank else list(ranks), len(ranks), kind)


def live_models() -> list[TrainedModel]:
    return [*wrapped_models.values(), *(model for model, _ in _unwrapped_models.values() if model.owner() is not None)]


def may_a_check_be_due() -> bool:
    """Return True if a known model's check is due, or if an optimizer that has not stepped may bring a new model."""
    return bool(_optimizers_without_steps) or any(model.is_check_due for model in live_models())


def _forget_wrapped_model(key: int) -> None:
    wrapped_models.pop(key, None)
    _models_by_optimizer.clear()


def add_wrapped_model(model: TrainedModel) -> TrainedModel:
    key = identity(model.owner())
    wrapped_models[key] = model
    weakref.finalize(model.owner(), _forget_wrapped_model, key).atexit = False
    _models_by_optimizer.clear()
    training_events.state.needs_before_step = True
    return model


def _on_ddp_created(info: ddp_registry.DdpInfo) -> None:
    wrapper = Wrapper(tuple(info.ranks), tuple(info.ranks), lambda ddp: named_parameters(wrapped_module(ddp)))
    add_wrapped_model(TrainedModel(info.model_id, info.created_at, info.reference(), wrapper)).ddp_info = info


def _has_another_model_stepped(earlier: TrainedModel, steps_then: dict[TrainedModel, int]) -> bool:
    """Return True if a model that is still in use has stepped since the earlier unwrapped model's first step."""
    if any(model.steps > steps_then.get(model, model.steps) for model in wrapped_models.values()):
        return True
    if earlier.owner() is not None:  # The earlier optimizer may be one of a list, all created in one line.
        return False
    return any(model.unwrapped and model.steps > steps_then.get(model, 0) for model in live_models())


def _unwrapped_model_id(number: int, parameters: list[Any], modules: list[Any], pipeline_size: int) -> ModelId:
    """Return the id of a model that is distributed over the largest mesh of its DTensors, or else over every rank."""
    world_size = sys.modules[patch_table.C10D].get_world_size()
    tensors = [*parameters, *(tensor for module in modules for tensor in named_parameters(module).values())]
    ranks = max((mesh.ranks for mesh in meshes.meshes_of(tensors)), key=len, default=())
    if not ranks:
        return ModelId(number, meshes.own_rank(), [], world_size // pipeline_size, "loose")
    if len(ranks) * pipeline_size < world_size:
        reason = "Unwrapped DTensors were compared only within their device mesh, which does not have every rank."
        emit_once(NotChecked(Topic.PARAMETERS, reason))
    return new_model_id("dtensor", number, ranks)


def _unwrapped_model(optimizer: Any, parameters: list[Any]) -> TrainedModel | None:
    """Return the model for an optimizer's unwrapped parameters.

    Ranks may have different optimizers, so the model's number is not a count. It comes from the line, the shapes and
    the pipeline stages.
    """
    c10d, created_at = sys.modules.get(patch_table.C10D), object_origins.created_at.get(optimizer)
    if not (parameters and c10d and c10d.is_initialized()):
        return None
    line = created_at and (os.path.basename(created_at.file), created_at.line)
    stages = pipeline_stages.stages_with(parameters)
    shapes = [list(parameter.shape) for parameter in parameters]
    number = zlib.crc32(repr((line, shapes, sorted(stage.stage_index for stage in stages))).encode())
    while number in _unwrapped_models:
        earlier, steps_then = _unwrapped_models[number]
        if earlier.owner() is optimizer:
            return earlier
        if number not in _recreated_numbers and _has_another_model_stepped(earlier, steps_then):
            _recreated_numbers.add(number)
            log_measurement(ParametersRecreated(earlier.model_id))
        if number in _recreated_numbers:
            return None
        number += 1
    if len(_unwrapped_models) == _MAX_UNWRAPPED_MODELS:
        reason = f"Unwrapped parameters were compared for the first {_MAX_UNWRAPPED_MODELS} optimizers only."
        emit_once(NotChecked(Topic.PARAMETERS, reason))
        return None
    unwrapped = UnwrappedParameters(parameters)
    modules = [] if wrapped_models else [module() for module in unwrapped.modules.values()]
    model_id = _unwrapped_model_id(number, parameters, modules, stages[0].group_size if stages else 1)
    model = TrainedModel(model_id, created_at, optimizer)
    model.unwrapped = unwrapped
    _unwrapped_models[number] = model, {other: other.steps for other in live_models()}
    return model


def _are_shard_copies(tensors: list[Any], model: TrainedModel) -> bool:
    """Return True if the tensors look like higher-precision copies of the model's FSDP shards."""
    shapes = {local_shard(parameter).shape for parameter in model.parameters().values()}
    return (
        model.model_id.kind == "fsdp"
        and len(tensors) > 1
        and all(local_shard(each).shape in shapes for each in tensors)
    )


def set_trained_by(optimizer: Any, model: TrainedModel) -> None:
    _optimizers_without_steps.pop(identity(optimizer), None)
    _models_by_optimizer[identity(optimizer)] = [model]


def trained_by(optimizer: Any) -> list[TrainedModel]:
    models = _models_by_optimizer.get(identity(optimizer))
    if models is not None:
        return models
    with hide_from_modes.disabled():
        return _find_models(optimizer)


def _find_models(optimizer: Any) -> list[TrainedModel]:
    _optimizers_without_steps.pop(identity(optimizer), None)
    trained = {id(parameter): parameter for parameter in optimizer_parameters(optimizer)}
    if not trained:
        reason = "An optimizer was skipped, because its param_groups cannot be read without running its code."
        emit_once(NotChecked(Topic.PARAMETERS, reason))
    parameter_ids = {model: set(map(id, model.parameters().values())) for model in list(wrapped_models.values())}
    models = [model for model, ids in parameter_ids.items() if not ids.isdisjoint(trained)]
    outside = [tensor for key, tensor in trained.items() if not any(key in ids for ids in parameter_ids.values())]
    copied = [] if models else [model for model in parameter_ids if _are_shard_copies(outside, model)]
    for model in copied:
        model.has_shard_copies = True
    unwrapped = None if copied else _unwrapped_model(optimizer, possible_replicas(outside, bool(parameter_ids)))
    models += [unwrapped] if unwrapped else copied
    _models_by_optimizer[identity(optimizer)] = models
    return models


def _before_optimizer_change(optimizer: Any, *_: Any, **__: Any) -> None:
    _models_by_optimizer.pop(identity(optimizer), None)  # The key may have been another optimizer's.
    _optimizers_without_steps[identity(optimizer)] = live_optimizers[identity(optimizer)] = optimizer
    training_events.state.needs_before_step = True
    object_origins.created_at.setdefault(optimizer, stack_frames.user_frame())


def install() -> None:
    ddp_registry.on_ddp_created.add(_on_ddp_created)
    patch_table.OPTIMIZER_ADD_PARAM_GROUP.observe(before=_before_optimizer_change)
    patch_table.OPTIMIZER_SETSTATE.observe(before=_before_optimizer_change)
