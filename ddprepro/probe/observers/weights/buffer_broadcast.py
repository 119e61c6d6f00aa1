"""Sees DDP overwrite a buffer that an earlier forward saved for a backward still to come."""

from __future__ import annotations

import functools
import sys
import time
import weakref
from typing import Any, NamedTuple

from ... import device_reads, safe_introspection, stack_frames
from ...checksums import is_plain
from ...event_log import emit
from ...patching import observe, when_imported
from ...protocol import BufferOverwritten, Frame
from ...topics import Topic
from ..training import ddp_forward, deferred_reads

TOPIC = Topic.BUFFER_BROADCASTS


class _Broadcast(NamedTuple):
    """One onto a buffer that a graph may hold."""

    buffer: weakref.ref[Any]
    references: int
    changed: Any  # a truth value, on the buffer's device
    position: Frame | None


class _Buffer(NamedTuple):
    """As it was before a broadcast."""

    name: str
    tensor: Any
    references: int
    value: Any | None  # kept only if a graph may hold the buffer


# gloo's thread holds a view of a lone buffer for a moment after its broadcast, which would pass for a graph's hold.
_MAX_SECONDS_TO_LET_GO = 1
_USUAL_SECONDS_TO_LET_GO = 0.05

_buffers: list[_Buffer] = []  # those of the broadcast in progress
_held_on: set[str] = set()  # the names of buffers that something else, such as a hook, keeps after a broadcast
_broadcasts: dict[str, _Broadcast] = {}
_unread: dict[str, Any] = {}  # whether backward has used a changed buffer, since the last reading
_forwarded: set[int] = set()  # the ids of wrappers that have had a forward since the last backward
_reported: set[str] = set()


def _before_broadcast(ddp: Any) -> None:
    _buffers.clear()
    is_repeat = id(ddp) in _forwarded
    _forwarded.add(id(ddp))
    if device_reads.is_capturing():
        return
    batch_norm = sys.modules["torch.nn.modules.batchnorm"]._NormBase
    for prefix, module in safe_introspection.named_modules(safe_introspection.wrapped_module(ddp)):
        # In training mode its backward uses the batch's statistics, and not the running ones that it also saves.
        if safe_introspection.is_a(module, batch_norm) and module.training:
            continue
        for name, buffer in safe_introspection.own_buffers(module, prefix):
            if name not in _reported and is_plain(buffer):
                references = buffer._use_count()  # any besides Python's is a graph's, perhaps
                value = buffer.detach().clone() if is_repeat and references > 1 else None
                _buffers.append(_Buffer(name, buffer, references, value))


def _wait_for_broadcast_to_let_go() -> None:
    """Not for a buffer on an accelerator, where the host must not be held up."""
    deadline = time.monotonic() + _MAX_SECONDS_TO_LET_GO
    for name, buffer, references, _ in _buffers:
        while buffer._use_count() > references and buffer.is_cpu and name not in _held_on:
            if time.monotonic() > deadline:
                _held_on.add(name)
            time.sleep(0.0001)


def _after_broadcast(*_: Any) -> None:
    _wait_for_broadcast_to_let_go()
    for name, buffer, references, before in _buffers:
        if before is None:
            continue
        changed = ((buffer != before) & (before == before)).any()
        earlier = _broadcasts.get(name)
        if earlier and earlier.buffer() is buffer:
            changed |= earlier.changed
        _broadcasts[name] = _Broadcast(weakref.ref(buffer), references, changed, stack_frames.user_position())
    _buffers.clear()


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
    used = {} if device_reads.is_capturing() else _take_released()
    _broadcasts.clear()
    for name, broadcast in used.items():
        changed = broadcast.changed
        _unread[name] = changed | _unread[name].to(changed.device) if name in _unread else changed
        deferred_reads.request(name, [_unread[name]], functools.partial(_report, name, broadcast.position))
    if used and not device_reads.in_use():  # nothing to wait for
        deferred_reads.deliver()


def _start_watching(ddp: Any) -> None:
    """Only a job that has buffers, and two forwards in one step, pays for this."""
    if not ddp.will_sync_module_buffers():
        return
    ddp_forward.repeat_observers.remove(_start_watching)
    _forwarded.add(id(ddp))
    time.sleep(_USUAL_SECONDS_TO_LET_GO)  # the first forward's broadcast was not watched
    kind = sys.modules["torch.nn.parallel.distributed"].DistributedDataParallel
    observe(kind, "_sync_buffers", before=_before_broadcast, after=_after_broadcast)
    observe(sys.modules["torch.autograd"], "backward", before=_before_backward, after=_after_backward)


def _prepare(_: Any) -> None:
    # Before 2.12 autograd notices by itself, and raises.
    if tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) >= (2, 12):
        ddp_forward.repeat_observers.append(_start_watching)


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _prepare)
