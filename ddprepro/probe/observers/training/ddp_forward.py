"""Tells the other observers of each forward pass through DDP, FSDP or DeepSpeed."""

from __future__ import annotations

import sys
from typing import Any, Callable

from ... import device_reads, patch_table, stack_frames
from ...callbacks import Callbacks, uses_no_tensor
from ...safe_introspection import identity
from . import trained_models
from .trained_models import TrainedModel

STEPS_WITH_INPUTS = 128
# This is given the DDP, for a forward pass that follows another one in the same step.
on_repeated_forward: Callbacks[Callable[[Any], None]] = Callbacks()
# This is given the DDP and its TrainedModel, for a forward pass with gradients. Its callbacks must use no tensor.
on_training_forward: Callbacks[Callable[[Any, Any], None]] = Callbacks()
# This is given the arguments of a forward pass with gradients, in the first steps and before each checked step.
on_inputs: Callbacks[Callable[[TrainedModel, Any], None]] = Callbacks()
on_evaluation: Callbacks[Callable[[], None]] = Callbacks()  # for a forward pass without gradients


def _report_inputs(model: TrainedModel, arguments: Any) -> None:
    if (model.steps < STEPS_WITH_INPUTS or model.is_check_due) and not device_reads.is_capturing():
        on_inputs.notify_safely(model, arguments)


def report_forward(model: TrainedModel, arguments: Any) -> None:
    """Report a forward pass through a wrapper other than DDP."""
    if sys.modules["torch"].is_grad_enabled():
        model.steps_at_last_forward = model.steps
        _report_inputs(model, arguments)
    else:
        on_evaluation.notify()


@uses_no_tensor
def _before_forward(ddp: Any, *args: Any, **kwargs: Any) -> None:
    model = trained_models.wrapped_models.get(identity(ddp))
    if model and model.steps_at_last_forward == model.steps:
        on_repeated_forward.notify_safely(ddp)
    if not sys.modules["torch"].is_grad_enabled():
        on_evaluation.notify()
        return
    on_training_forward.notify(ddp, model)
    if not model:  # The DDP was unpickled or copied.
        return
    model.steps_at_last_forward = model.steps
    if model.is_check_due or model.steps < STEPS_WITH_INPUTS:
        if not (args or kwargs):  # The patched method has no arguments, but its caller in DDP has the inputs.
            variables = stack_frames.caller_frame().f_locals
            args, kwargs = variables.get("inputs", ()), variables.get("kwargs", {})
        _report_inputs(model, (args, kwargs))


def install() -> None:
    patch_table.DDP_FORWARD_START.observe(before=_before_forward)
