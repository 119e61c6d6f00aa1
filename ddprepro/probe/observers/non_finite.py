"""Finds a NaN or an infinity in a rank's own inputs, loss or gradients, before all_reduce spreads it to every rank.

On the CPU, each loss is read at once, and one that is not finite makes that step a checked step. On an accelerator,
that read would make the host wait. The sums are then kept on the device and read later, when the weights of that step
no longer exist. So the sum of one small parameter is kept as well.
"""

from __future__ import annotations

import functools
import math
import struct
import sys
import time
from typing import Any, NamedTuple

from .. import device_reads, stack_frames, training_events
from ..checksums import float_bits, has_data, is_readable, local_shard
from ..event_log import log_measurement
from ..probe_state import probe_state
from ..protocol import Frame, ModelId, NonFinite, NonFiniteParameter
from ..safe_introspection import optimizer_parameters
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
    """What one element of a device's buffer is the sum of."""

    device: Any
    what: Any  # the kind of tensor, or the name of a parameter
    step: int  # of the process, or of the parameter's model
    position: Frame | None
    model: TrainedModel | None = None  # set only for a parameter


class _CheckedStep(NamedTuple):
    """The latest checked step. It is kept without its model, which the job may free before the sums are read."""

    model_id: ModelId
    model_steps: int
    process_steps: int

    def to_model_step(self, process_step: int) -> int:
        """Scale the process's count of steps to this model's, since there may be several models."""
        return self.model_steps - (self.process_steps - process_step) * self.model_steps // self.process_steps


class _State:
    is_checking_gradients = False  # A checked step follows this backward pass.
    uses_accelerator = True  # as of the latest checked step
    backward_at: Frame | None = None
    last_checked: _CheckedStep | None = None
    events = 0


state = probe_state.section(_State)
_buffers: dict[Any, Any] = probe_state.container(dict)  # by device; a sum in a backward pass then allocates nothing
_pending: dict[_Sum, int] = probe_state.container(dict)  # the index of each sum in its device's buffer
_finite_parameter: ObjectMap[str] = ObjectMap()  # by model, the name of the parameter whose latest sum was finite
_smallest_parameter: ObjectMap[tuple[int, str]] = ObjectMap()  # the id and the name, by model
_first_step_time: ObjectMap[float] = ObjectMap()  # by model


def _add_sum(what: str, position: Frame | None, tensor: Any, model: TrainedModel | None = None) -> None:
    torch, values = sys.modules["torch"], local_shard(tensor)
    if not (is_readable(values) and values.is_floating_point()) or len(_pending) >= _MAX_PENDING_SUMS:
        return
    if values.device not in _buffers:
        if values.device.type != "cpu" and not device_reads.may_keep_new_tensors():
            return
        _buffers[values.device] = torch.zeros(_MAX_PENDING_SUMS, dtype=torch.float32, device=values.device)
    entry = _Sum(values.device, what, (model or training_events.state).steps + 1, position, model)
    is_new = entry not in _pending
    total = _buffers[values.device][_pending.setdefault(entry, len(_pending))]
    (total.copy_ if is_new else total.add_)(values.detach().sum(dtype=torch.float32))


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


def _choose_smallest_parameter(model: TrainedModel, optimizer: Any) -> None:
    """Choose among the parameters that have a gradient, because a NaN in the loss reaches only those."""
    trained = {id(parameter) for parameter in optimizer_parameters(optimizer) if parameter.grad is not None}
    sizes = [(local_shard(p).numel(), name, id(p)) for name, p in model.parameters().items() if id(p) in trained]
    if smallest := min((entry for entry in sizes if entry[0]), default=None):
        _smallest_parameter.set(model, (smallest[2], smallest[1]))


def _after_every_step(model: TrainedModel, optimizer: Any) -> None:
    if device_reads.is_capturing():
        return
    if model.is_check_due:
        _choose_smallest_parameter(model, optimizer)
    key, name = _smallest_parameter.get(model) or (0, "")
    for parameter in optimizer_parameters(optimizer):
        if id(parameter) == key:
            _add_sum(name, stack_frames.user_frame(), parameter, model)


def _report(checked: _CheckedStep, sums: dict[_Sum, int], bits: dict[Any, list[int]]) -> None:
    events: dict[str, NonFinite | NonFiniteParameter] = {}
    for entry, index in sums.items():
        is_finite = math.isfinite(struct.unpack("f", struct.pack("i", bits[entry.device][index]))[0])
        if entry.model:  # A mask may be infinite from the start, so only a change counts.
            was_finite = _finite_parameter.replace(entry.model, entry.what if is_finite else "") == entry.what
            if was_finite and not is_finite:
                events[f".{entry.what}"] = NonFiniteParameter(
                    entry.model.model_id, entry.step, entry.what, entry.position
                )
        elif not is_finite:
            step = checked.to_model_step(entry.step)
            events.setdefault(entry.what, NonFinite(checked.model_id, step, entry.what, entry.position))
    for event in list(events.values())[: _MAX_EVENTS - state.events]:
        state.events += 1
        log_measurement(event)


def _request_sums() -> None:
    if not (_pending and state.last_checked):
        return
    devices = list({entry.device for entry in _pending})
    report = functools.partial(_report, state.last_checked, dict(_pending))
    used = [float_bits(_buffers[device][: len(_pending)]) for device in devices]
    deferred_reads.request(__name__, used, lambda values: report(dict(zip(devices, values))))
    _pending.clear()


def _after_checked_step(model: TrainedModel, _: Any) -> None:
    state.is_checking_gradients = False
    state.uses_accelerator = bool(device_reads.accelerators_in_use())
    state.last_checked = _CheckedStep(model.model_id, model.steps, training_events.state.steps)
    seconds = time.monotonic() - _first_step_time.setdefault(model, time.monotonic())
    if model.steps >= _STEPS_WITH_EVERY_LOSS and seconds < model.steps * _SHORT_STEP_SECONDS:
        step_counters.before_backward.remove(_before_backward)
        checked_steps.after_every_step.remove(_after_every_step)
    elif state.uses_accelerator:
        checked_steps.after_every_step.add(_after_every_step)


def install() -> None:
    ddp_forward.on_inputs.add(_on_inputs)
    step_counters.before_backward.add(_before_backward)
    checked_steps.after_checked_step.add(_after_checked_step)
    deferred_reads.before_device_read.add(_request_sums)
