"""Finds a NaN or an infinity in a rank's own inputs, loss or gradients, before all_reduce spreads it to every rank."""

from __future__ import annotations

import functools
import math
import sys
import time
from typing import Any, NamedTuple

from .. import device_reads, stack_frames, training_events
from ..checksums import has_data, is_readable, local_shard
from ..event_log import log_measurement
from ..probe_state import probe_state
from ..protocol import Frame, NonFinite
from . import step_counters
from .data.sample_hashing import batch_parts
from .training import checked_steps, ddp_forward, deferred_reads, trained_models
from .training.object_origins import ObjectMap
from .training.trained_models import TrainedModel

_MAX_PENDING_SUMS = 4096
_MAX_EVENTS = 256
# After this many steps, the loss is no longer read in a job whose steps are so short that the read would slow them.
_STEPS_WITH_EVERY_LOSS = 4096
_SHORT_STEP_SECONDS = 0.002


class _Sum(NamedTuple):
    """The sum of a tensor, which stays on its device until the next checked step."""

    what: Any
    steps_taken: int
    position: Frame | None
    total: Any


class _State:
    is_checking_gradients = False  # A checked step follows this backward pass.
    uses_accelerator = True  # as of the latest checked step
    backward_at: Frame | None = None
    events = 0


state = probe_state.section(_State)
_pending: list[_Sum] = probe_state.container(list)
_first_step_time: ObjectMap[float] = ObjectMap()  # by model


def _add_sum(what: str, position: Frame | None, tensor: Any) -> None:
    values = local_shard(tensor)
    if is_readable(values) and values.is_floating_point() and len(_pending) < _MAX_PENDING_SUMS:
        total = values.detach().sum(dtype=sys.modules["torch"].float32)
        _pending.append(_Sum(what, training_events.state.steps, position, total))


def _on_inputs(model: TrainedModel, arguments: Any) -> None:
    if model.is_check_due:
        state.is_checking_gradients = True
        position = stack_frames.user_frame()
        for part in batch_parts(arguments):
            _add_sum("input", position, part)


def on_gradient_bucket(bucket: Any) -> None:
    if not device_reads.is_capturing():
        _add_sum("gradient", state.backward_at, bucket)


def _before_backward(tensors: Any) -> None:
    """Check the loss. On the CPU it is read at once, which is faster than keeping it."""
    loss = tensors[0] if type(tensors) in (list, tuple) and tensors else tensors
    if state.uses_accelerator:
        if not device_reads.is_capturing():
            state.backward_at = stack_frames.user_frame()
            _add_sum("loss", state.backward_at, loss)
        return
    if state.is_checking_gradients:
        state.backward_at = stack_frames.user_frame()
    is_scalar = type(loss) is sys.modules["torch"].Tensor and not loss.dim() and has_data(loss)
    if is_scalar and not math.isfinite(abs(loss.item())):
        _add_sum("loss", stack_frames.user_frame(), loss)
        for model in trained_models.live_models():
            model.request_check("non-finite")


def _report(model: TrainedModel, steps_taken: int, sums: list[_Sum], values: list[list[int]]) -> None:
    first_events: dict[str, NonFinite] = {}
    for entry, (is_finite,) in zip(sums, values):
        if not is_finite:  # The process's count of steps is scaled to this model's, since there may be several.
            step = model.steps - (steps_taken - entry.steps_taken - 1) * model.steps // steps_taken
            first_events.setdefault(entry.what, NonFinite(model.model_id, step, entry.what, entry.position))
    for event in list(first_events.values())[: _MAX_EVENTS - state.events]:
        state.events += 1
        log_measurement(event)


def _after_checked_step(model: TrainedModel, _: Any) -> None:
    state.is_checking_gradients = False
    state.uses_accelerator = bool(device_reads.accelerators_in_use())
    seconds = time.monotonic() - _first_step_time.setdefault(model, time.monotonic())
    if model.steps >= _STEPS_WITH_EVERY_LOSS and seconds < model.steps * _SHORT_STEP_SECONDS:
        step_counters.before_backward.remove(_before_backward)
    if _pending:
        report = functools.partial(_report, model, training_events.state.steps, list(_pending))
        deferred_reads.request(__name__, [sys.modules["torch"].isfinite(entry.total) for entry in _pending], report)
        _pending.clear()


def install() -> None:
    ddp_forward.on_inputs.add(_on_inputs)
    step_counters.before_backward.add(_before_backward)
    checked_steps.after_checked_step.add(_after_checked_step)
