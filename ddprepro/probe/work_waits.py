"""Sees a thread wait on the handle of a collective or a transfer. That method is native, so no stack shows it."""

from __future__ import annotations

import _thread
import sys
import weakref
from typing import Any

from .patching import observe, when_imported

waiting_threads: set[int] = set()
_futures: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # those that a handle gave, by id
_watches_futures = False


def _before_wait(_: Any, *timeout: Any, **named_timeout: Any) -> None:
    if not (timeout or named_timeout):  # a wait with a time limit of its own ends by itself
        waiting_threads.add(_thread.get_ident())


def _after_wait(*_: Any, **__: Any) -> None:
    waiting_threads.discard(_thread.get_ident())


def _before_future_wait(future: Any) -> None:
    if id(future) in _futures:
        waiting_threads.add(_thread.get_ident())


def _got_future(future: Any, _: Any) -> None:
    global _watches_futures
    _futures[id(future)] = future
    if not _watches_futures:  # only a job that asks a handle for its future pays for this
        _watches_futures = True
        observe(sys.modules["torch"]._C.Future, "wait", _before_future_wait, after=_after_wait, failed=_after_wait)


def _watch(_: Any) -> None:
    native = sys.modules.get("torch._C._distributed_c10d") or sys.modules["torch.distributed"]  # the second before 1.8
    observe(native.Work, "wait", before=_before_wait, after=_after_wait, failed=_after_wait)
    if hasattr(native.Work, "get_future"):
        observe(native.Work, "get_future", after=_got_future)


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _watch)
