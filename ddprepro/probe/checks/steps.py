"""Tells the checks of each optimizer step that trains a DDP, and makes a sampled step's one read of the device."""

from __future__ import annotations

from typing import Any, Callable

from .. import devices, training, wrappers
from ..events import emit
from ..patching import notify
from ..protocol import Stepped
from . import readings

_LONGEST_STRIDE = 512
observers: list[Callable[[wrappers.Wrapper, Any], None]] = []
sample_observers: list[Callable[[wrappers.Wrapper, Any], None]] = []


def stride_at(step: int) -> int:
    """Each of the first 8 steps, then 4 in each doubling. The same on every rank."""
    return 1 << max(0, step.bit_length() - 3)


def _after_step(optimizer: Any, steps: int) -> None:
    if steps == 1:
        emit(Stepped())
    sampled = False
    for wrapper, ddp in wrappers.stepped_by(optimizer):
        wrapper.steps += 1
        for observer in observers:
            notify(observer, wrapper, ddp)
        if wrapper.steps < wrapper.next_sample:
            continue
        wrapper.next_sample += min(_LONGEST_STRIDE, stride_at(wrapper.steps))
        if not devices.is_capturing():
            sampled = True
            for observer in sample_observers:
                notify(observer, wrapper, ddp)
    if sampled:
        readings.deliver()


def install() -> None:
    training.step_observers.append(_after_step)
