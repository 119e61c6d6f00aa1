"""DDP's own collectives on a torch before 2.14, which makes them in C++ with no hook. Their shapes are not known.

A step's reduction counts as one call. It is written down before the backward, and taken back if the group's sequence
number shows that none was issued.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any

from ...event_log import emit
from ...patching import observe, when_imported
from ...protocol import NotChecked
from ...topics import Topic
from .. import step_counters
from ..training import ddp_forward
from . import process_groups
from .collective_log import Group

TOPIC = Topic.DDP_COLLECTIVES
_armed: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # each DDP whose next backward reduces
_expected: list[tuple[Any, Group, int, int | None]] = []  # with the group's count of calls, ours and torch's


def sequence_number(own: Any) -> int | None:
    with contextlib.suppress(AttributeError, RuntimeError):  # before 1.9, and on some backends
        return int(own._get_sequence_number_for_group())
    return None


def _forward(ddp: Any, _: Any) -> None:
    group = process_groups.by_id.get(id(ddp.process_group))
    if group and getattr(vars(ddp).get("_join_config"), "enable", False):
        # A rank that has finished stands in for the others' native calls with calls from Python.
        del process_groups.by_id[id(ddp.process_group)]
        emit(NotChecked(Topic.COLLECTIVES, "collectives after join() are compared from torch 2.14 on"))
    elif group and ddp.require_backward_grad_sync:
        _armed[ddp] = None


def _before_backward(_: Any) -> None:
    for own in {id(ddp.process_group): ddp.process_group for ddp in _armed}.values():
        group = process_groups.by_id.get(id(own))
        if group:
            group.write(step_counters.now.backward_caller, "all_reduce")
            if group.ring:
                _expected.append((own, group, group.ring.count, sequence_number(own)))


def _after_backward() -> None:
    while _expected:
        own, group, count, number = _expected.pop()
        if number is None or number != sequence_number(own):
            step_counters.now.collectives += 1
            _armed.clear()
        elif group.ring and group.ring.count == count:
            group.ring.take_back()


def _broadcasting(ddp: Any, *_: Any, **__: Any) -> None:
    group = process_groups.by_id.get(id(ddp.process_group))
    if group:
        group.write(sys._getframe(2), "broadcast")


def _watch(module: Any) -> None:
    if not hasattr(sys.modules["torch.distributed"].ProcessGroup, "register_pre_hook"):
        ddp_forward.training_observers.append(_forward)
        step_counters.backward_observers.append(_before_backward)
        step_counters.after_backward_observers.append(_after_backward)
        observe(module.DistributedDataParallel, "__init__", before=_building)
        observe(module.DistributedDataParallel, "_distributed_broadcast_coalesced", before=_broadcasting)


def _building(_: Any, *args: Any, **kwargs: Any) -> None:
    own = kwargs.get("process_group") or sys.modules["torch.distributed"].group.WORLD
    if (
        id(own) in process_groups.by_id and len(args) < 6 and kwargs.get("device_mesh") is None
    ):  # the sixth may be a group
        process_groups.by_id[id(own)].write(sys._getframe(2), "broadcast")


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _watch)
