"""Chooses the optimizer steps at which the probe takes checksums, and reads the device once at each of them."""

from __future__ import annotations

from typing import Any, Callable

from ... import device_reads, training_events
from ...callbacks import Callbacks, call_safely, uses_no_tensor
from ...event_log import emit
from ...protocol import OptimizerStepped
from . import deferred_reads, trained_models

EARLY_STEPS = 32
MAX_INTERVAL = 512
StepCallback = Callable[[trained_models.TrainedModel, Any], None]  # It is given the model and the optimizer.
after_every_step: Callbacks[StepCallback] = Callbacks()
before_checked_step: Callbacks[StepCallback] = Callbacks()
after_checked_step: Callbacks[StepCallback] = Callbacks()


def interval_at(step: int) -> int:
    """Return the distance to the next step of the schedule 1 to 32, 40, 48, 56, 64, 80, 96, and so on."""
    return 1 if step < EARLY_STEPS else 1 << (step.bit_length() - 3)


def is_scheduled(step: int) -> bool:
    return step % interval_at(step) == 0


def _before_step(optimizer: Any) -> None:
    for model in trained_models.trained_by(optimizer):
        if model.is_check_due and not device_reads.is_capturing():
            before_checked_step.notify(model, optimizer)


def _check(models: list[trained_models.TrainedModel], optimizer: Any) -> None:
    if not device_reads.is_capturing():
        for model in models:
            after_checked_step.notify(model, optimizer)
        deferred_reads.before_device_read.notify()
        deferred_reads.read_all()


@uses_no_tensor
def _after_step(optimizer: Any, steps: int) -> None:
    if steps == 1:
        emit(OptimizerStepped(observes_modules=True))
    due = []
    for model in trained_models.trained_by(optimizer):
        if after_every_step.functions:
            after_every_step.notify_safely(model, optimizer)
        model.steps += 1
        rate: Any = object.__getattribute__(optimizer, "param_groups")[0].get("lr")  # trained_by has read it safely.
        if issubclass(type(rate), float):
            model.learning_rate_sum += float.__float__(rate)
        if model.is_check_due or model.steps + 1 >= model.next_checked_step:
            due += [model] * model.is_check_due
            if model.steps >= model.next_checked_step:
                model.next_checked_step += min(MAX_INTERVAL, interval_at(model.steps))
            model.is_check_due = model.steps + 1 >= model.next_checked_step
            training_events.state.needs_before_step = model.is_check_due or trained_models.may_a_check_be_due()
    if due:
        call_safely(_check, due, optimizer)


def install() -> None:
    training_events.before_step.add(_before_step)
    training_events.after_step.add(_after_step)
