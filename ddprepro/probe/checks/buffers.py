"""Sees DDP overwrite a buffer that an earlier forward saved for a backward still to come."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, NamedTuple

from .. import devices, frames
from ..events import emit
from ..patching import observe, when_imported
from ..protocol import BufferOverwritten, Frame
from . import forwards, readings


class _Broadcast(NamedTuple):
    """One onto a buffer that a graph may hold."""

    buffer: weakref.ref[Any]
    references: int
    changed: Any  # a truth value, on the buffer's device
    position: Frame | None


_saved: list[tuple[str, Any, Any]] = []  # name, buffer, and its value before the broadcast
_broadcasts: dict[str, _Broadcast] = {}
_unread: dict[str, Any] = {}  # whether backward has used a changed buffer, since the last reading
_forwarded: set[int] = set()  # the ids of wrappers that have had a forward since the last backward
_reported: set[str] = set()


def _before_broadcast(ddp: Any) -> None:
    _saved.clear()
    if id(ddp) not in _forwarded:
        _forwarded.add(id(ddp))
        return
    if devices.is_capturing():
        return
    batch_norm = sys.modules["torch.nn.modules.batchnorm"]._NormBase
    for prefix, module in ddp.module.named_modules():
        # In training mode its backward uses the batch's statistics, and not the running ones that it also saves.
        if isinstance(module, batch_norm) and module.training:
            continue
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if buffer._use_count() > 1 and name not in _reported:  # a reference besides Python's: a graph's, perhaps
                _saved.append((name, buffer, buffer.detach().clone()))


def _after_broadcast(*_: Any) -> None:
    for name, buffer, before in _saved:
        changed = ((buffer != before) & (before == before)).any()
        earlier = _broadcasts.get(name)
        if earlier and earlier.buffer() is buffer:
            changed |= earlier.changed
        _broadcasts[name] = _Broadcast(weakref.ref(buffer), buffer._use_count(), changed, frames.user_position())
    _saved.clear()


def _take_released() -> dict[str, _Broadcast]:
    """The broadcasts onto buffers that a graph has let go of."""
    released = {}
    for name, broadcast in list(_broadcasts.items()):
        buffer = broadcast.buffer()
        if buffer is None or buffer._use_count() < broadcast.references:
            released[name] = _broadcasts.pop(name)
    return released


def _report(name: str, position: Frame | None, answers: list[list[int]]) -> None:
    del _unread[name]
    if answers[0][0]:
        _reported.add(name)
        emit(BufferOverwritten(name, position))


def _before_backward(*_: Any, **__: Any) -> None:
    if _broadcasts:
        _take_released()  # their graphs were dropped unused


def _after_backward(*_: Any, **__: Any) -> None:
    _forwarded.clear()
    if not _broadcasts:
        return
    used = {} if devices.is_capturing() else _take_released()
    _broadcasts.clear()
    for name, broadcast in used.items():
        changed = broadcast.changed
        _unread[name] = changed | _unread[name].to(changed.device) if name in _unread else changed
        readings.request(name, [_unread[name]], functools.partial(_report, name, broadcast.position))
    if used and not devices.in_use():  # nothing to wait for
        readings.deliver()


def _start_watching(ddp: Any) -> None:
    """Only a job that has buffers, and two forwards in one step, pays for this."""
    if not ddp.will_sync_module_buffers():
        return
    forwards.repeat_observers.remove(_start_watching)
    _forwarded.add(id(ddp))
    kind = sys.modules["torch.nn.parallel.distributed"].DistributedDataParallel
    observe(kind, "_sync_buffers", before=_before_broadcast, after=_after_broadcast)
    observe(sys.modules["torch.autograd"], "backward", before=_before_backward, after=_after_backward)


def _prepare(_: Any) -> None:
    # Before 2.12 autograd notices by itself, and raises.
    if tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) >= (2, 12):
        forwards.repeat_observers.append(_start_watching)


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _prepare)
