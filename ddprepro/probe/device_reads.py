"""Reading numbers from a device, which makes the host wait for it."""

from __future__ import annotations

import sys
from itertools import chain, islice
from typing import Any

_ACCELERATORS = ("torch.cuda", "torch.xpu", "torch.mtia", "torch.npu")


def in_use() -> list[Any]:
    """Asking anything else of an accelerator that is not in use could initialise it."""
    modules = filter(None, map(sys.modules.get, _ACCELERATORS))
    return [module for module in modules if getattr(module, "is_initialized", bool)()]


def is_capturing() -> bool:
    """A read would ruin the capture of a graph, and any other work of ours would become part of it."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for module in in_use())


def read_at_once(tensors: list[Any]) -> list[list[int]]:
    """The values of small tensors of integers or truth values, for a single wait."""
    torch = sys.modules["torch"]
    alike: dict[tuple[Any, Any], list[int]] = {}
    for index, tensor in enumerate(tensors):
        alike.setdefault((tensor.device, tensor.dtype), []).append(index)
    values: dict[int, list[int]] = {}
    for on_host in (True, False):  # apart, since a copy to a device waits for it too
        groups = [group for (device, _), group in alike.items() if (device.type == "cpu") == on_host]
        parts = [torch.cat([tensors[index].reshape(-1) for index in group]).long() for group in groups]
        if parts:
            joined = iter(torch.cat([part.to(parts[0].device) for part in parts]).tolist())
            for index in chain(*groups):
                values[index] = list(islice(joined, tensors[index].numel()))
    return [values[index] for index in range(len(tensors))]
