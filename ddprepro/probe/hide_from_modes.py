"""Hides the probe's tensor operations from the job's `__torch_function__` modes and dispatch modes."""

import contextlib
from typing import Any, Callable, ContextManager, Iterator

_disable_torch_function: Callable[[], ContextManager[Any]] = contextlib.nullcontext
_disable_dispatch_modes: Callable[[], ContextManager[Any]] = contextlib.nullcontext
_count_dispatch_modes: Callable[[], int] = int


@contextlib.contextmanager
def _disable_both() -> Iterator[None]:
    with _disable_torch_function(), _disable_dispatch_modes():
        yield


def disabled() -> ContextManager[Any]:
    return _disable_both() if _count_dispatch_modes() else _disable_torch_function()


def connect(disable_torch_function: Any, count_dispatch_modes: Any, disable_dispatch_modes: Any) -> None:
    """Start to use torch's own functions. Each is None on a torch that does not have it."""
    global _disable_torch_function, _count_dispatch_modes, _disable_dispatch_modes
    _disable_torch_function = disable_torch_function or _disable_torch_function
    if count_dispatch_modes and disable_dispatch_modes:
        _count_dispatch_modes, _disable_dispatch_modes = count_dispatch_modes, disable_dispatch_modes
