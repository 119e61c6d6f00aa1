"""Counts backward passes, DDP's forward passes and the collectives called from Python, for `verify_training`."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from . import patch_table
from .probe_state import probe_state


class GradientSyncCounters:
    """The counts of the operations that compute and move gradients."""

    def __init__(self) -> None:
        self.backward_passes = 0
        self.reducing_forwards: Counter[int] = Counter()  # DDP forward passes outside no_sync, by parameter id
        self.values_sent = 0  # by collectives and transfers, since the first backward pass
        self.values_sent_before_last_backward = 0
        self.moves_tensors = False  # The rank gathers, broadcasts or sends tensors, as in model parallelism.


counters = probe_state.section(GradientSyncCounters)


def _count_backward(*_: Any, **__: Any) -> None:
    counters.backward_passes += 1
    counters.values_sent_before_last_backward = counters.values_sent


def _count_forward(ddp: Any, *_: Any, **__: Any) -> None:
    if sys.modules["torch"].is_grad_enabled() and ddp.require_backward_grad_sync:
        counters.reducing_forwards.update(map(id, ddp.module.parameters()))


def _numel(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return sum(map(_numel, value))
    return value.numel() if isinstance(value, sys.modules["torch"].Tensor) else 0


def _count_all_reduce(*args: Any, **kwargs: Any) -> None:
    if counters.backward_passes:
        counters.values_sent += max(map(_numel, [*args, *kwargs.values()]), default=0)


def _count_transfer(*args: Any, **kwargs: Any) -> None:
    sent_before = counters.values_sent
    _count_all_reduce(*args, **kwargs)
    counters.moves_tensors |= counters.values_sent - sent_before > 1  # A single value is only a flag.


def install() -> None:
    patch_table.BACKWARD.observe(before=_count_backward)
    patch_table.GRAD.observe(before=_count_backward)
    patch_table.DDP_PRE_FORWARD.observe(before=_count_forward)
    patch_table.FUNCTIONAL_ALL_REDUCE.observe(before=_count_all_reduce)
    patch_table.FUNCTIONAL_TRANSFER.observe(before=_count_transfer)
    patch_table.SEND_OR_RECV.observe(before=_count_transfer)
    for operation, patch in patch_table.COLLECTIVES.items():
        patch.observe(before=_count_all_reduce if operation == "all_reduce" else _count_transfer)
