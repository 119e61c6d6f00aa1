"""Writes each collective down before it is issued, since a mismatch can abort the rank at once.

From torch 2.14 a group's own hook sees them all, but not their reduce operations, which ProcessGroup's methods do.
Before that, those methods see all that Python calls, and `native_calls` adds DDP's.
"""

from __future__ import annotations

import _thread
import functools
import sys
from types import FrameType
from typing import Any

from ...collective_names import SIZED_BY_OUTPUTS
from ...collective_names import operation_named
from ...library_frames import WRAPPERS_CALLS
from ...patching import notify
from ...patching import observe
from ...patching import when_imported
from ...topics import Topic
from .. import non_finite
from .. import step_counters
from ..training import trained_models
from . import process_groups
from . import user_collectives
from .collective_log import Group

TOPIC = Topic.COLLECTIVES
_HOOK_ID = 0xDD9E9E0
_TAKES_OUTPUTS_FIRST = ("all_gather", "all_to_all", "reduce_scatter", "gather", "scatter")
_reduce_operations: dict[int, str] = {}  # by thread, for the call that it is making


def _calling_frame(depth: int) -> FrameType | None:
    return step_counters.now.backward_caller or sys._getframe(depth).f_back


def _write(
    group: Group, frame: FrameType | None, operation: str, inputs: list[Any], outputs: list[Any], reduce: str, root: int
) -> None:
    if operation == "barrier" or not (inputs or outputs):
        group.write(frame, operation)
        return
    sized = outputs if operation in SIZED_BY_OUTPUTS else inputs
    shown = (outputs if operation == "scatter" or not inputs else inputs)[0]
    size = 0
    if operation != "all_to_all":
        for tensor in sized:
            size += tensor.numel() * tensor.element_size()
    site = group.write(frame, operation, shown.dtype, shown.shape, size, reduce, root)
    if site and site.via in WRAPPERS_CALLS and (trained_models.wrapped or site.via != "backward"):
        if site.via == "backward" and non_finite.is_watching:
            notify(non_finite.reducing, shown)
    elif site:
        notify(user_collectives.calling, group, site, operation, shown, reduce)


_operation_by_hook_name: dict[int, str | None] = {}


def _hooked(group: Group, call: Any) -> None:
    name = int(call.name)  # each look at torch's objects is dear, and an enum's hash is one
    if name not in _operation_by_hook_name:
        _operation_by_hook_name[name] = operation_named(call.name.name)
    operation = _operation_by_hook_name[name]
    if operation:
        reduce, inputs = _reduce_operations.pop(_thread.get_ident(), ""), call.input_tensors
        outputs = call.output_tensors if operation in SIZED_BY_OUTPUTS or not inputs else []
        _write(group, _calling_frame(2), operation, inputs, outputs, reduce, call.root)


def _hook(own: Any, group: Group) -> None:
    own.register_pre_hook(_HOOK_ID, functools.partial(notify, _hooked, group))


def _unhook(own: Any) -> None:
    own.unregister_pre_hook(_HOOK_ID)


_reduce_names: dict[int, str] = {}


def _reduce_operation(args: Any, kwargs: Any) -> str:
    last = kwargs.get("opts", kwargs.get("op", args[-1] if args else None))
    chosen = getattr(last, "reduceOp", last)
    if type(chosen).__name__ not in ("ReduceOp", "RedOpType"):
        return ""
    kind = getattr(chosen, "op", chosen)
    number = int(kind)
    if number not in _reduce_names:  # pybind11 finds a name by a slow search
        _reduce_names[number] = kind.name
    return _reduce_names[number]


def _note_reduce_operation(own: Any, *args: Any, **kwargs: Any) -> None:
    if id(own) in process_groups.by_id:
        _reduce_operations[_thread.get_ident()] = _reduce_operation(args, kwargs)


def _forget_reduce_operation(*_: Any, **__: Any) -> None:
    _reduce_operations.pop(_thread.get_ident(), None)


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, sys.modules["torch"].Tensor) else []


def _watch_method(kind: Any, name: str, operation: str) -> None:
    def called(own: Any, *args: Any, **kwargs: Any) -> None:
        if id(own) in process_groups.by_id:
            first, second = (_tensors(args[index : index + 1]) for index in (0, 1))
            inputs, outputs = (second, first) if operation in _TAKES_OUTPUTS_FIRST else (first, [])
            last = kwargs.get("opts", kwargs.get("root", args[-1] if args else None))
            root = last if type(last) is int else getattr(last, "rootRank", -1)
            reduce = _reduce_operation(args, kwargs)
            _write(process_groups.by_id[id(own)], _calling_frame(2), operation, inputs, outputs, reduce, root)

    observe(kind, name, before=called)


def _transferring(*_: Any, **__: Any) -> None:
    step_counters.now.moves += 1
    user_collectives.seen.transfers = True


def _watch(c10d: Any) -> None:
    kind = getattr(c10d, "ProcessGroup", None) or sys.modules["torch.distributed"].ProcessGroup  # as in torch 1.6
    has_hooks = hasattr(kind, "register_pre_hook")
    if has_hooks:
        process_groups.new_observers.append(_hook)
        process_groups.end_observers.append(_unhook)
    for name in dir(kind):
        operation = operation_named(name)
        if operation and not has_hooks:
            _watch_method(kind, name, operation)
        elif operation and "reduce" in operation:
            observe(kind, name, before=_note_reduce_operation, failed=_forget_reduce_operation)
        elif name in ("send", "recv", "recv_anysource"):
            observe(kind, name, before=_transferring)


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _watch)
