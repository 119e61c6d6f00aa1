"""Tells the checks of each step that trains a model, and makes a sampled step's one read of the device."""

from __future__ import annotations

from typing import Any, Callable

from ... import device_reads
from ... import training_events
from ...event_log import emit
from ...patching import notify_all
from ...protocol import OptimizerStepped
from ...topics import Topic
from . import deferred_reads
from . import trained_models

TOPIC = Topic.OPTIMIZER_STEPS
EARLY = 32  # steps, each of which is sampled
LONGEST_STRIDE = 512
Observer = Callable[[trained_models.Model, Any], None]  # given the optimizer too
observers: list[Observer] = []
before_sample_observers: list[Observer] = []
sample_observers: list[Observer] = []


def stride_at(step: int) -> int:
    """Each of the early steps, then 4 in each doubling. The same on every rank."""
    return 1 if step < EARLY else 1 << (step.bit_length() - 3)


def _before_step(optimizer: Any) -> None:
    for model in trained_models.trained_by(optimizer):
        if model.is_due and not device_reads.is_capturing():
            notify_all(before_sample_observers, model, optimizer)


def _after_step(optimizer: Any, steps: int) -> None:
    if steps == 1:
        emit(OptimizerStepped())
    sampled = False
    for model in trained_models.trained_by(optimizer):
        notify_all(observers, model, optimizer)
        is_due = model.is_due
        model.steps += 1
        rate: Any = object.__getattribute__(optimizer, "param_groups")[0].get("lr")  # trained_by has read it safely
        model.rates += float.__float__(rate) if issubclass(type(rate), float) else 0.0
        if model.steps >= model.next_sample:
            model.next_sample += min(LONGEST_STRIDE, stride_at(model.steps))
        model.is_due = model.steps + 1 >= model.next_sample
        if model.is_due or is_due:
            training_events.before_steps.are_wanted = model.is_due or trained_models.may_one_be_due()
        if is_due and not device_reads.is_capturing():
            sampled = True
            notify_all(sample_observers, model, optimizer)
    if sampled:
        deferred_reads.deliver()


def install() -> None:
    training_events.before_step_observers.append(_before_step)
    training_events.step_observers.append(_after_step)
