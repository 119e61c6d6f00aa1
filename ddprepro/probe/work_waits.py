"""Notes which threads are in `wait()` of a collective's handle. That method is native, so no stack shows it."""

from __future__ import annotations

import _thread
import weakref
from typing import Any

from . import patch_table
from .callbacks import uses_no_tensor

waiting_threads: set[int] = set()
_futures: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # from `Work.get_future`, by id


@uses_no_tensor
def _before_wait(_: Any, *timeout: Any, **named_timeout: Any) -> None:
    if not (timeout or named_timeout):  # A wait with its own time limit ends by itself.
        waiting_threads.add(_thread.get_ident())


@uses_no_tensor
def _after_wait(*_: Any, **__: Any) -> None:
    waiting_threads.discard(_thread.get_ident())


def _before_future_wait(future: Any) -> None:
    if id(future) in _futures:
        waiting_threads.add(_thread.get_ident())


def _after_get_future(future: Any, _: Any) -> None:
    if not patch_table.FUTURE_WAIT.wrapped:  # Only a job that asks a handle for its future pays for this patch.
        patch_table.FUTURE_WAIT.observe(_before_future_wait, after=_after_wait, failed=_after_wait)
    _futures[id(future)] = future


def install() -> None:
    patch_table.WORK_WAIT.observe(_before_wait, after=_after_wait, failed=_after_wait)
    patch_table.WORK_GET_FUTURE.observe(after=_after_get_future)
    patch_table.FUTURE_WAIT.require(__name__)
