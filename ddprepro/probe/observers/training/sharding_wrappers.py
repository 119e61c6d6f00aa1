"""Finds the models of FSDP2, FSDP1 and DeepSpeed, at their first forward pass."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from typing import Any, Callable

from ... import patch_table, stack_frames, training_events
from ...protocol import PLAN_VARIABLE, ModelKind
from ...safe_introspection import attribute, identity, named_parameters, wrapped_module
from . import ddp_forward, meshes, trained_models
from .trained_models import TrainedModel, Wrapper

_numbers = itertools.count(1)


def _add_model(kind: ModelKind, owner: Any, wrapper: Wrapper) -> TrainedModel:
    model_id = trained_models.new_model_id(kind, -next(_numbers), wrapper.ranks)
    return trained_models.add_wrapped_model(TrainedModel(model_id, stack_frames.user_frame(), owner, wrapper))


def _on_forward(owner: Any, add_model: Callable[[], TrainedModel | None], arguments: Any) -> None:
    model = trained_models.wrapped_models.get(identity(owner)) or add_model()
    if model:
        ddp_forward.report_forward(model, arguments)


def _fsdp2_groups(root_state: Any) -> list[Any]:
    return [
        group
        for state in (root_state._state_ctx.all_states if root_state else ())
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    ]


def _fsdp2_parameters(root_state: weakref.ref[Any], _: Any) -> dict[str, Any]:
    """Return the sharded parameters. After a forward pass, a module may hold the unsharded ones in their place."""
    return {each._param_fqn: each.sharded_param for group in _fsdp2_groups(root_state()) for each in group.fsdp_params}


def _add_fsdp2_model(root_state: Any, module: Any) -> TrainedModel | None:
    # Under expert parallelism, the experts are sharded over fewer ranks than the other parameters.
    ranks = max(
        (meshes.mesh_of(group.mesh_info.mesh).ranks for group in _fsdp2_groups(root_state)), key=len, default=()
    )
    wrapper = Wrapper(ranks, (), functools.partial(_fsdp2_parameters, weakref.ref(root_state)))
    return _add_model("fsdp", module, wrapper) if ranks else None


def _after_fsdp2_pre_forward(_: Any, state: Any, module: Any, args: Any, kwargs: Any) -> None:
    if state._is_root:
        root = state._modules[0] if hasattr(state, "_modules") else module  # One state may manage several modules.
        _on_forward(root, functools.partial(_add_fsdp2_model, state, root), (args, kwargs))


def _fsdp1_parameters(ignored_ids: set[int], module: Any) -> dict[str, Any]:
    parameters = named_parameters(module).items()
    return {name.replace("_fsdp_wrapped_module.", ""): each for name, each in parameters if id(each) not in ignored_ids}


def _add_fsdp1_model(root_state: Any, module: Any) -> TrainedModel:
    ranks = meshes.ranks_of_group(root_state.process_group)
    strategies = {state.sharding_strategy.name for state in root_state._all_fsdp_states}
    replicas = ranks if strategies == {"NO_SHARD"} else ()
    if all("HYBRID" in strategy for strategy in strategies):
        replicas = meshes.ranks_of_group(root_state._inter_node_pg)
        everyone, device_mesh = meshes.ranks_of_group(None), getattr(root_state, "_device_mesh", None)
        ranks = everyone if len(ranks) * len(replicas) == len(everyone) else ranks
        ranks = meshes.mesh_of(device_mesh).ranks if device_mesh else ranks
    ignored_ids = {id(parameter) for state in root_state._all_fsdp_states for parameter in state._ignored_params}
    return _add_model("fsdp1", module, Wrapper(ranks, replicas, functools.partial(_fsdp1_parameters, ignored_ids)))


def _after_fsdp1_pre_forward(_: Any, state: Any, module: Any, args: Any, kwargs: Any) -> None:
    if state._is_root:
        _on_forward(module, functools.partial(_add_fsdp1_model, state, module), (args, kwargs))


def _deepspeed_parameters(engine: Any) -> dict[str, Any]:
    """Return the parameters. Under ZeRO-3 they are empty, and each has its shard in `ds_tensor`."""
    parameters = named_parameters(wrapped_module(engine))
    return {name: attribute(parameter, "ds_tensor", parameter) for name, parameter in parameters.items()}


def _add_deepspeed_model(engine: Any) -> TrainedModel:
    """Claim no replicas. ZeRO copies each updated shard to every rank, so the weights are equal even after a fault."""
    ranks = meshes.ranks_of_group(attribute(engine, "data_parallel_group"))
    return _add_model("deepspeed", engine, Wrapper(ranks, (), _deepspeed_parameters))


def _before_deepspeed_forward(engine: Any, /, *args: Any, **kwargs: Any) -> None:
    _on_forward(engine, functools.partial(_add_deepspeed_model, engine), (args, kwargs))


def _after_deepspeed_step(_: Any, engine: Any, *__: Any, **___: Any) -> None:
    """Count one step. DeepSpeed has called the optimizer once for each group, on flat copies of the parameters."""
    training_events.observe_steps()
    if (optimizer := attribute(engine, "basic_optimizer")) is not None:
        model = trained_models.wrapped_models.get(identity(engine)) or _add_deepspeed_model(engine)
        trained_models.set_trained_by(optimizer, model)
        training_events.count_step(optimizer)


def install() -> None:
    patch_table.FSDP_ROOT_PRE_FORWARD.observe(after=_after_fsdp2_pre_forward)
    patch_table.FSDP1_ROOT_PRE_FORWARD.observe(after=_after_fsdp1_pre_forward)
    patch_table.DEEPSPEED_FORWARD.observe(before=_before_deepspeed_forward)
    if not os.environ.get(
        PLAN_VARIABLE
    ):  # `compare` reads the gradients, which exist only inside the optimizer's step.
        ignore, observe = training_events.ignore_steps, training_events.observe_steps
        patch_table.DEEPSPEED_STEP.observe(ignore, _after_deepspeed_step, failed=observe)
