"""A NaN or an infinity in a rank's own inputs, loss or gradients, before a reduction spreads it to every rank."""

from __future__ import annotations

import functools
import math
import sys
import time
from typing import Any

from .. import device_reads, stack_frames, training_events
from ..checksums import has_data, is_plain, local_part
from ..event_log import measure
from ..protocol import Frame, NonFinite
from ..topics import Topic
from . import step_counters
from .data.sample_hashing import parts_of
from .training import ddp_forward
from .training import deferred_reads
from .training import object_origins
from .training import checked_steps
from .training import trained_models

TOPIC = Topic.NON_FINITE_VALUES
_MAX_WAITING = 4096
_MAX_EVENTS = 256
_STEPS_WITH_EVERY_LOSS = 4096
_QUICK_SECONDS = 0.002  # a step so short feels the reading of its loss
is_watching = False  # the gradients of this backward, as a sampled step follows it
_is_accelerated = True  # as of the latest sample
# What each is, the steps of the process by then, the user's line, and its sum.
_waiting: list[tuple[Any, int, Frame | None, Any]] = []
_loss_at: Frame | None = None
_events = 0


def _note(what: str, position: Frame | None, tensor: Any) -> None:
    own = local_part(tensor)
    if is_plain(own) and own.is_floating_point() and len(_waiting) < _MAX_WAITING:
        total = own.detach().sum(dtype=sys.modules["torch"].float32)
        _waiting.append((what, training_events.steps_taken(), position, total))


def _forward(model: trained_models.Model, arguments: Any) -> None:
    global is_watching
    if model.is_due:
        is_watching, position = True, stack_frames.user_position()
        for part in parts_of(arguments):
            _note("input", position, part)


def reducing(bucket: Any) -> None:
    if not device_reads.is_capturing():
        _note("gradient", _loss_at, bucket)


def _backward(tensors: Any) -> None:
    """On the host each loss is read at once, which is quicker than keeping it."""
    global _loss_at
    loss = tensors[0] if type(tensors) in (list, tuple) and tensors else tensors
    if _is_accelerated:
        if not device_reads.is_capturing():
            _loss_at = stack_frames.user_position()
            _note("loss", _loss_at, loss)
        return
    if is_watching:
        _loss_at = stack_frames.user_position()
    is_readable = type(loss) is sys.modules["torch"].Tensor and not loss.dim() and has_data(loss)
    if is_readable and not math.isfinite(abs(loss.item())):
        _note("loss", stack_frames.user_position(), loss)
        for model in trained_models.living():
            model.want_sample("non-finite")


def _report(model: trained_models.Model, steps_by_now: int, noted: list[Any], answers: list[list[int]]) -> None:
    global _events
    firsts: dict[str, NonFinite] = {}
    for (what, steps_by_then, position, _), (is_finite,) in zip(noted, answers):
        if not is_finite:
            step = model.steps - (steps_by_now - steps_by_then - 1) * model.steps // steps_by_now
            firsts.setdefault(what, NonFinite(model.identity, step, what, position))
    for event in list(firsts.values())[: _MAX_EVENTS - _events]:
        _events += 1
        measure(event)


def _leave_quick_steps_alone(model: trained_models.Model) -> None:
    notes = object_origins.notes_on(model)
    started = notes.setdefault("first step's time", time.monotonic())
    is_quick = model.steps >= _STEPS_WITH_EVERY_LOSS and time.monotonic() - started < model.steps * _QUICK_SECONDS
    if is_quick and _backward in step_counters.backward_observers:
        step_counters.backward_observers.remove(_backward)


def _sample(model: trained_models.Model, _: Any) -> None:
    global is_watching, _is_accelerated
    is_watching, _is_accelerated = False, bool(device_reads.in_use())
    _leave_quick_steps_alone(model)
    noted, torch = list(_waiting), sys.modules["torch"]
    _waiting.clear()
    if noted:
        report = functools.partial(_report, model, training_events.steps_taken(), noted)
        deferred_reads.request(__name__, [torch.isfinite(total) for *_, total in noted], report)


def install() -> None:
    ddp_forward.input_observers.append(_forward)
    step_counters.backward_observers.append(_backward)
    checked_steps.sample_observers.append(_sample)
