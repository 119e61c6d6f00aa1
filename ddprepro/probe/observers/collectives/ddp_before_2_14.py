"""Logs DDP's own collectives on a torch before 2.14, which issues them from C++ without a hook.

Their shapes are not known, and a step's gradient reduction counts as one collective. It is logged before the backward
pass, and removed again if the process group's sequence number shows that nothing was issued.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any

from ... import patch_table, stack_frames
from ...collective_ring_buffer import RingBuffer
from ...error_topics import Topic
from ...event_log import emit
from ...probe_state import probe_state
from ...protocol import NotChecked
from ...wrapping import when_imported
from .. import step_counters
from ..training import ddp_forward
from .process_groups import logs_by_id

# The keys are the DDPs whose next backward pass reduces gradients, in the order of their forward passes.
_will_reduce: weakref.WeakKeyDictionary[Any, None] = probe_state.container(weakref.WeakKeyDictionary)
# Each entry is a process group, its ring buffer, and the counts of its collectives by the probe and by torch.
_logged_in_advance: list[tuple[Any, RingBuffer, int, int | None]] = probe_state.container(list)


def sequence_number(group: Any) -> int | None:
    with contextlib.suppress(AttributeError, RuntimeError):  # torch before 1.9 and some backends have none.
        return int(group._get_sequence_number_for_group())
    return None


def _on_training_forward(ddp: Any, _: Any) -> None:
    if id(ddp.process_group) not in logs_by_id:
        return
    if getattr(vars(ddp).get("_join_config"), "enable", False):
        # A rank that has finished answers the other ranks' native collectives with collectives from Python.
        del logs_by_id[id(ddp.process_group)]
        emit(NotChecked(Topic.COLLECTIVES, "Collectives after DDP's join() are compared on torch 2.14 or later only."))
    elif ddp.require_backward_grad_sync:
        _will_reduce[ddp] = None


def _before_backward(_: Any) -> None:
    for key, group in {id(ddp.process_group): ddp.process_group for ddp in _will_reduce}.items():
        if log := logs_by_id.get(key):
            log.write(step_counters.state.backward_caller, "all_reduce")
            if log.ring:
                _logged_in_advance.append((group, log.ring, log.ring.count, sequence_number(group)))


def _after_backward() -> None:
    while _logged_in_advance:
        group, ring, count, number = _logged_in_advance.pop()
        if number is None or number != sequence_number(group):
            step_counters.state.collectives += 1
            _will_reduce.clear()
        elif ring.count == count:
            ring.remove_latest()


def _log_broadcast(group: Any) -> None:
    if id(group) in logs_by_id:
        logs_by_id[id(group)].write(stack_frames.caller_frame(), "broadcast")


def _before_ddp_init(_: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) < 6 and kwargs.get("device_mesh") is None:  # The sixth argument may be a process group.
        _log_broadcast(kwargs.get("process_group") or sys.modules[patch_table.DISTRIBUTED].group.WORLD)


def _observe_ddp(_: Any) -> None:
    if not patch_table.COLLECTIVE_PRE_HOOK.get():
        ddp_forward.on_training_forward.add(_on_training_forward)
        step_counters.before_backward.add(_before_backward)
        step_counters.after_backward.add(_after_backward)
        patch_table.DDP_INIT.observe(before=_before_ddp_init)
        patch_table.DDP_BROADCAST.observe(before=lambda ddp, *_, **__: _log_broadcast(ddp.process_group))


def install() -> None:
    patch_table.SEQUENCE_NUMBER.require(__name__)
    when_imported(patch_table.DISTRIBUTED, _observe_ddp)
