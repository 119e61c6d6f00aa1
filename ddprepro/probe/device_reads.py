"""Reads numbers from a device. Each read makes the host wait for the device, so the probe makes very few."""

from __future__ import annotations

import sys
from itertools import chain, islice
from typing import Any

_ACCELERATORS = ("torch.cuda", "torch.xpu", "torch.mtia", "torch.npu")


def accelerators_in_use() -> list[Any]:
    """Return the modules of the initialised accelerators. Any other question to an unused one could initialise it."""
    modules = filter(None, map(sys.modules.get, _ACCELERATORS))
    return [module for module in modules if getattr(module, "is_initialized", bool)()]


def is_capturing() -> bool:
    """Return True during the capture of a CUDA graph. A read would break it, and other work would become part of it."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for module in accelerators_in_use())


def read_together(tensors: list[Any]) -> list[list[int]]:
    """Return the values of small integer or boolean tensors, with a single wait for the device."""
    torch = sys.modules["torch"]
    by_device_and_dtype: dict[tuple[Any, Any], list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_device_and_dtype.setdefault((tensor.device, tensor.dtype), []).append(index)
    values: dict[int, list[int]] = {}
    for on_host in (True, False):  # They are read apart, because a copy to a device waits for it too.
        groups = [group for (device, _), group in by_device_and_dtype.items() if (device.type == "cpu") == on_host]
        parts = [torch.cat([tensors[index].reshape(-1) for index in group]).long() for group in groups]
        if parts:
            joined = iter(torch.cat([part.to(parts[0].device) for part in parts]).tolist())
            for index in chain(*groups):
                values[index] = list(islice(joined, tensors[index].numel()))
    return [values[index] for index in range(len(tensors))]
