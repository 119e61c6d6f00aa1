"""Tells the checks of each forward through a wrapper."""

from __future__ import annotations

import sys
from typing import Any, Callable

from ... import device_reads
from ...patching import notify_all, observe, when_imported
from ...topics import Topic
from . import trained_models

TOPIC = Topic.FORWARD_PASSES
repeat_observers: list[Callable[[Any], None]] = []  # told of a DDP's forward that follows another before its step
training_observers: list[Callable[[Any, Any], None]] = []  # told of each that has gradients, and of its Model
# Given the arguments of each forward with gradients, FSDP's too, that comes early or before a sampled step.
input_observers: list[Callable[[trained_models.Model, Any], None]] = []
STEPS_WITH_INPUTS = 128
_FALLBACK = "forward"
_watched = _FALLBACK


def _show_inputs(model: trained_models.Model, arguments: Any) -> None:
    if (model.steps < STEPS_WITH_INPUTS or model.is_due) and not device_reads.is_capturing():
        notify_all(input_observers, model, arguments)


def _forward(ddp: Any, *args: Any, **kwargs: Any) -> None:
    model = trained_models.wrapped.get(id(ddp))
    if model and model.forwarded_at == model.steps:
        notify_all(repeat_observers, ddp)
    if not sys.modules["torch"].is_grad_enabled():
        return
    notify_all(training_observers, ddp, model)
    if not model:  # an unpickled or copied wrapper
        return
    model.forwarded_at = model.steps
    if model.is_due or model.steps < STEPS_WITH_INPUTS:
        # Past the wrapper, to DDP's own method.
        given = {"inputs": args, "kwargs": kwargs} if _watched == _FALLBACK else sys._getframe(2).f_locals
        _show_inputs(model, (given.get("inputs"), given.get("kwargs")))


def _watch(module: Any) -> None:
    global _watched
    # torch.compile may trace forward itself, but then returns before it comes to this method.
    if hasattr(module.DistributedDataParallel, "_check_sync_bufs_pre_fwd"):
        _watched = "_check_sync_bufs_pre_fwd"
    observe(module.DistributedDataParallel, _watched, before=_forward)


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _watch)
    trained_models.sharded_forward_observers.append(_show_inputs)
