"""Collects small tensors that stay on their device until a checked step, or the end of the job, reads them at once."""

from __future__ import annotations

import atexit
import contextlib
from typing import Any, Callable, Hashable, List

from ... import device_reads, patch_table, process_failures
from ...callbacks import Callbacks, call_safely
from ...error_topics import Topic
from ...event_log import emit_once
from ...probe_state import probe_state
from ...protocol import NotChecked

_MAX_SECONDS_UNTIL_IDLE = 5.0
Receiver = Callable[[List[List[int]]], None]  # It is given the values of each tensor.
_requests: dict[Hashable, tuple[list[Any], Receiver]] = probe_state.container(dict)
# These make their requests just before a checked step or the end of the job reads them. They must run no kernel.
before_device_read: Callbacks[Callable[[], None]] = Callbacks()


def request(key: Hashable, tensors: list[Any], receiver: Receiver) -> None:
    """Ask for the values of integer or boolean tensors. This replaces any earlier request with the same key."""
    _requests[key] = tensors, receiver


def read_all() -> None:
    """Read the tensors of all requests, and call the receivers in the order of the requests."""
    requests = list(_requests.values())
    _requests.clear()
    values = iter(device_reads.read_together([tensor for tensors, _ in requests for tensor in tensors]))
    for tensors, receiver in requests:
        call_safely(receiver, [next(values) for _ in tensors])


def read_remaining(*_: Any, **__: Any) -> None:
    """Read what was recorded after the last checked step, unless the device hangs or has failed."""
    before_device_read.notify()
    devices = {tensor.device for tensors, _ in _requests.values() for tensor in tensors}
    with contextlib.suppress(RuntimeError):  # After an error in a kernel, every call to the device raises it again.
        if not devices or device_reads.is_capturing():
            return
        if device_reads.wait_until_idle(devices, _MAX_SECONDS_UNTIL_IDLE):
            read_all()
            return
    _requests.clear()
    reason = "The steps after the last checked step were not read, because the device did not respond."
    emit_once(NotChecked(Topic.NON_FINITE_VALUES, reason))


def _after_init_process_group(*_: Any, **__: Any) -> None:
    atexit.register(call_safely, read_remaining)  # It is registered now, so that it runs before torch's own handlers.


def install() -> None:
    patch_table.INIT_PROCESS_GROUP.observe(after=_after_init_process_group)
    patch_table.DESTROY_PROCESS_GROUP.observe(after=read_remaining)
    process_failures.on_child_end.add(read_remaining)
