"""Sees a thread wait on the handle of a collective or a transfer. That method is native, so no stack shows it."""

from __future__ import annotations

import _thread
import sys
from typing import Any

from .patching import observe, when_imported

waiting_threads: set[int] = set()


def _before_wait(_: Any, *timeout: Any, **named_timeout: Any) -> None:
    if not (timeout or named_timeout):  # a wait with a time limit of its own ends by itself
        waiting_threads.add(_thread.get_ident())


def _after_wait(*_: Any, **__: Any) -> None:
    waiting_threads.discard(_thread.get_ident())


def _watch(_: Any) -> None:
    native = sys.modules.get("torch._C._distributed_c10d") or sys.modules["torch.distributed"]  # the second before 1.8
    observe(native.Work, "wait", before=_before_wait, after=_after_wait, failed=_after_wait)


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _watch)
