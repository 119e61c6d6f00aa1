"""Reading numbers from a device, which makes the host wait for it."""

from __future__ import annotations

import sys
from typing import Any

_ACCELERATORS = ("torch.cuda", "torch.xpu", "torch.mtia", "torch.npu")


def in_use() -> list[Any]:
    """Asking anything else of an accelerator that is not in use could initialise it."""
    modules = filter(None, map(sys.modules.get, _ACCELERATORS))
    return [module for module in modules if getattr(module, "is_initialized", bool)()]


def is_capturing() -> bool:
    """A read would ruin the capture of a graph, and any other work of ours would become part of it."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for module in in_use())


def read_at_once(numbers: list[Any]) -> list[int]:
    """The values of tensors that each hold one integer or truth value, for a single wait."""
    torch = sys.modules["torch"]
    alike: dict[tuple[Any, Any], list[int]] = {}
    for index, number in enumerate(numbers):
        alike.setdefault((number.device, number.dtype), []).append(index)
    values: dict[int, int] = {}
    for on_host in (True, False):  # apart, since a copy to a device waits for it too
        groups = [group for (device, _), group in alike.items() if (device.type == "cpu") == on_host]
        parts = [torch.stack([numbers[index] for index in group]).long() for group in groups]
        if parts:
            joined = torch.cat([part.to(parts[0].device) for part in parts])
            values.update(zip((index for group in groups for index in group), joined.tolist()))
    return [values[index] for index in range(len(numbers))]
