"""Detects that DDP's broadcast overwrites a buffer that an earlier forward pass saved for its backward pass."""

from __future__ import annotations

import functools
import time
import weakref
from typing import Any, NamedTuple

from ... import device_reads, patch_table, stack_frames
from ...checksums import is_readable
from ...event_log import emit
from ...patching import is_torch_at_least
from ...probe_state import probe_state
from ...protocol import BufferOverwritten, Frame
from ...safe_introspection import direct_buffers, is_instance, named_modules, wrapped_module
from ..training import ddp_forward, deferred_reads

# gloo's thread holds a view of a single buffer for a moment after its broadcast. That looks like a graph's reference.
_MAX_SECONDS_UNTIL_RELEASE = 1
_USUAL_SECONDS_UNTIL_RELEASE = 0.05


class _Broadcast(NamedTuple):
    """A DDP broadcast into a buffer that autograd may have saved."""

    buffer: weakref.ref[Any]
    use_count: int
    changed: Any  # a boolean tensor, on the buffer's device
    position: Frame | None


class _BufferBefore(NamedTuple):
    """A buffer as it was before a broadcast."""

    name: str
    tensor: Any
    use_count: int
    value: Any | None  # It is kept only if autograd may have saved the buffer.


_buffers: list[_BufferBefore] = probe_state.container(list)  # of the broadcast in progress
_never_released: set[str] = probe_state.container(set)  # buffers that something else, such as a hook, keeps hold of
_broadcasts: dict[str, _Broadcast] = probe_state.container(dict)
_unread: dict[str, Any] = probe_state.container(dict)  # whether backward has used a changed buffer, since the last read
_ddps_with_forward: set[int] = probe_state.container(set)  # by id, since the last backward pass
_reported: set[str] = probe_state.container(set)


def _before_broadcast(ddp: Any) -> None:
    _buffers.clear()
    is_repeat = id(ddp) in _ddps_with_forward
    _ddps_with_forward.add(id(ddp))
    if not device_reads.may_keep_new_tensors():
        return
    norm_class = patch_table.NORM_BASE.get()
    for prefix, module in named_modules(wrapped_module(ddp)):
        # In training mode, BatchNorm's backward pass uses the batch's statistics and not the running ones.
        if is_instance(module, norm_class) and module.training:
            continue
        for name, buffer in direct_buffers(module, prefix):
            if name not in _reported and is_readable(buffer):
                use_count = buffer._use_count()  # Any reference besides Python's may be autograd's.
                value = buffer.detach().clone() if is_repeat and use_count > 1 else None
                _buffers.append(_BufferBefore(name, buffer, use_count, value))


def _wait_until_gloo_releases_buffers() -> None:
    """Wait only for buffers on the CPU. With an accelerator, the host must not be held up."""
    deadline = time.monotonic() + _MAX_SECONDS_UNTIL_RELEASE
    for name, buffer, use_count, _ in _buffers:
        while buffer._use_count() > use_count and buffer.is_cpu and name not in _never_released:
            if time.monotonic() > deadline:
                _never_released.add(name)
            time.sleep(0.0001)


def _after_broadcast(*_: Any) -> None:
    _wait_until_gloo_releases_buffers()
    for name, buffer, use_count, before in _buffers:
        if before is None:
            continue
        changed = ((buffer != before) & (before == before)).any()  # The second comparison leaves out NaNs.
        earlier = _broadcasts.get(name)
        if earlier and earlier.buffer() is buffer:
            changed |= earlier.changed
        _broadcasts[name] = _Broadcast(weakref.ref(buffer), use_count, changed, stack_frames.user_frame())
    _buffers.clear()


def _take_released() -> dict[str, _Broadcast]:
    """Remove and return the broadcasts into buffers that autograd no longer holds."""
    released = {}
    for name, broadcast in list(_broadcasts.items()):
        buffer = broadcast.buffer()
        if buffer is None or buffer._use_count() < broadcast.use_count:
            released[name] = _broadcasts.pop(name)
    return released


def _report(name: str, position: Frame | None, values: list[list[int]]) -> None:
    del _unread[name]
    if values[0][0]:
        _reported.add(name)
        emit(BufferOverwritten(name, position))


def _before_backward(*_: Any, **__: Any) -> None:
    if _broadcasts:
        _take_released()  # The graphs that saved these buffers were freed without a backward pass.


def _after_backward(*_: Any, **__: Any) -> None:
    _ddps_with_forward.clear()
    if not _broadcasts:
        return
    used = {} if device_reads.is_capturing() else _take_released()
    _broadcasts.clear()
    for name, broadcast in used.items():
        changed = broadcast.changed
        _unread[name] = changed | _unread[name].to(changed.device) if name in _unread else changed
        deferred_reads.request(name, [_unread[name]], functools.partial(_report, name, broadcast.position))
    if used and not device_reads.accelerators_in_use():  # On the CPU, a read does not make the host wait.
        deferred_reads.read_all()


def _on_repeated_forward(ddp: Any) -> None:
    """Add the patches only now, so that only a job with buffers and two forward passes in one step pays for them."""
    if not is_torch_at_least("2.12"):  # On an older torch, autograd notices the overwrite and raises an error.
        ddp_forward.on_repeated_forward.remove(_on_repeated_forward)
    elif ddp.will_sync_module_buffers():
        ddp_forward.on_repeated_forward.remove(_on_repeated_forward)
        _ddps_with_forward.add(id(ddp))
        time.sleep(_USUAL_SECONDS_UNTIL_RELEASE)  # The broadcast of the first forward pass was not observed.
        patch_table.DDP_SYNC_BUFFERS.observe(_before_broadcast, _after_broadcast)
        patch_table.BACKWARD.observe(_before_backward, _after_backward)


def install() -> None:
    patch_table.DDP_SYNC_BUFFERS.require(__name__)
    patch_table.NORM_BASE.require(__name__)
    ddp_forward.on_repeated_forward.add(_on_repeated_forward)
