"""Hides the probe's tensor operations from the program's `__torch_function__` and dispatch modes."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, ContextManager, Iterator

_without_torch_function: Callable[[], ContextManager[Any]] = contextlib.nullcontext
_count_dispatch_modes: Callable[[], int] = int


@contextlib.contextmanager
def _without_any() -> Iterator[None]:
    with _without_torch_function(), sys.modules["torch.utils._python_dispatch"]._disable_current_modes():
        yield


def disabled() -> ContextManager[Any]:
    return _without_any() if _count_dispatch_modes() else _without_torch_function()


def on_torch_import(torch: Any) -> None:
    global _without_torch_function, _count_dispatch_modes
    _without_torch_function = getattr(torch._C, "DisableTorchFunction", _without_torch_function)
    if hasattr(sys.modules.get("torch.utils._python_dispatch"), "_disable_current_modes"):
        _count_dispatch_modes = torch._C._len_torch_dispatch_stack
