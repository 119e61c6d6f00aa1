"""Reads numbers from a device. Each read makes the host wait for the device, so the probe makes very few."""

from __future__ import annotations

import sys
import time
from itertools import chain, islice
from typing import Any

from . import patch_table
from .probe_state import probe_state

_BUILT_IN_ACCELERATORS = ("torch.cuda", "torch.xpu", "torch.mtia")
_POLL_SECONDS = 0.01


class _State:
    is_in_backward = False  # It is set only after the callbacks that come before a backward pass.


state = probe_state.section(_State)


def accelerators_in_use() -> dict[str, Any]:
    """Return the module of each initialised accelerator, by its name. Any other question could initialise one."""
    get_extension_name = patch_table.EXTENSION_DEVICE_NAME.get()  # such as "npu"
    names = (*_BUILT_IN_ACCELERATORS, f"torch.{get_extension_name()}") if get_extension_name else _BUILT_IN_ACCELERATORS
    return {name: sys.modules[name] for name in names if getattr(sys.modules.get(name), "is_initialized", bool)()}


def is_capturing() -> bool:
    """Return True during the capture of a CUDA graph. A read would break it, and other work would become part of it."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for module in accelerators_in_use().values())


def may_keep_new_tensors() -> bool:
    """Return False during the capture of a CUDA graph, and during a backward pass if an accelerator is in use.

    The memory could then come from the pool of a compiled graph, and torch.compile raises an error if it stays in use.
    """
    return not (is_capturing() or (state.is_in_backward and accelerators_in_use()))


def wait_until_idle(devices: set[Any], seconds: float) -> bool:
    """Return True once the devices have finished their work. A read of a device that hangs would never return."""
    deadline = time.monotonic() + seconds
    for device in devices:
        module = sys.modules.get(f"torch.{device.type}")
        if device.type != "cpu" and module and hasattr(module, "current_stream"):
            while not module.current_stream(device).query():
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
    return True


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
