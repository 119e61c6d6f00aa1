"""Determines whether DDP reduced the gradients that an optimizer step used, and if it did not, why."""

from __future__ import annotations

from typing import Any

from ... import ddp_registry, patch_table, stack_frames
from ...callbacks import uses_no_tensor
from ...protocol import Frame, UnreducedReason
from ...safe_introspection import optimizer_parameters
from .. import step_counters
from ..training import checked_steps, ddp_forward, trained_models
from ..training.trained_models import GradientSync, TrainedModel

_no_sync_at: Frame | None = None


def _unreduced_reason(sync: GradientSync) -> UnreducedReason | None:
    if sync.is_sync_enabled is None:
        return "no_forward" if sync.has_had_forward else "never_called"
    if not sync.is_sync_enabled:
        return "no_sync"
    backwards = step_counters.state.counts[step_counters.BACKWARDS]
    if backwards == sync.backwards_at_forward:
        return "no_backward"
    if step_counters.state.last_reduction == backwards:
        return None
    return "second_backward" if step_counters.state.last_reduction > sync.backwards_at_forward else "hooks_lost"


def line_of_cause(sync: GradientSync) -> Frame | None:
    """Return the user's line that explains why the gradients were not reduced, if there is one."""
    if sync.unreduced_reason == "no_sync":
        return sync.no_sync_at
    backward = step_counters.state.unreduced_at
    if not backward or sync.unreduced_reason not in ("never_called", "no_forward", "second_backward"):
        return None
    return stack_frames.to_frames([backward])[0]


def check_for_unused_parameters(model: TrainedModel, optimizer: Any) -> None:
    """Note if some parameters have no gradient. DDP holds a bucket back until each of its parameters has one."""
    ddp = model.ddp()
    if ddp is None or model.sync.unreduced_reason not in (None, "hooks_lost") or ddp.find_unused_parameters:
        return
    trainable = {id(parameter) for parameter in model.parameters().values() if parameter.requires_grad}
    lacks_grad = [parameter.grad is None for parameter in optimizer_parameters(optimizer) if id(parameter) in trainable]
    if any(lacks_grad) and not all(lacks_grad) and not vars(ddp).get("static_graph"):
        model.sync.unreduced_reason = "unused"


def _has_unobserved_reducer(ddp: Any) -> bool:
    return bool(vars(ddp).get("_use_python_reducer") or vars(ddp).get("_delay_all_reduce_all_params"))


def is_plain_average(model: TrainedModel) -> bool:
    """Return True if the step's gradients are known to be DDP's average, with no communication hook."""
    ddp = model.ddp()
    # With a second wrapper, the collectives in a backward pass may have been that wrapper's.
    if ddp is None or len(trained_models.wrapped_models) > 1:
        return False
    return not (vars(ddp).get("_comm_hooks") or _has_unobserved_reducer(ddp) or model.sync.unreduced_reason)


def _awaits_first_reduction(ddp: Any) -> bool:
    """Return True if no backward pass has reached the node that DDP adds to the outputs of a static graph."""
    return bool(vars(ddp).get("static_graph")) and vars(ddp).get("_static_graph_delay_allreduce_enqueued") is False


def _before_no_sync(*_: Any) -> None:
    global _no_sync_at
    _no_sync_at = stack_frames.user_frame()


def _on_training_forward(ddp: Any, model: TrainedModel | None) -> None:
    if model:
        sync = model.sync
        sync.has_had_forward = True
        sync.is_sync_enabled = ddp.require_backward_grad_sync
        sync.backwards_at_forward = step_counters.state.counts[step_counters.BACKWARDS]
        if not sync.is_sync_enabled:
            sync.no_sync_at = _no_sync_at or stack_frames.user_frame()


@uses_no_tensor
def _after_step(model: TrainedModel, _: Any) -> None:
    if not model.ddp_info or model.model_id.size == 1:
        return
    reason = _unreduced_reason(model.sync)
    if reason and _has_unobserved_reducer(model.ddp()):
        reason = None
    if reason == "hooks_lost" and _awaits_first_reduction(model.ddp()):
        reason = "output_unseen"
    if reason and not model.sync.unreduced_reason:  # It may be the last step of an epoch, with too few micro-batches.
        model.request_check("unreduced")
    model.sync.unreduced_reason = reason
    model.sync.is_sync_enabled = None


def _on_ddp_created(info: ddp_registry.DdpInfo) -> None:
    if info.model_id.size > 1:  # With one rank there is nothing to reduce.
        ddp_forward.on_training_forward.add(_on_training_forward)
        checked_steps.after_every_step.add(_after_step)


def install() -> None:
    patch_table.DDP_NO_SYNC.observe(before=_before_no_sync)
    ddp_registry.on_ddp_created.add(_on_ddp_created)
