"""Logs each collective before it is issued, because a mismatch can abort the rank at once.

From torch 2.14 a process group's pre-hook sees every collective, but only ProcessGroup's methods see the reduce
operation. On an older torch those methods see all that Python calls, and `ddp_before_2_14` adds DDP's collectives.
"""

from __future__ import annotations

import _thread
import functools
import sys
from typing import Any

from ... import patch_table, stack_frames
from ...callbacks import call_safely, uses_no_tensor
from ...collective_names import SIZED_BY_OUTPUTS, canonical_collective_name
from ...library_frames import DDP_AND_FSDP_CALLS
from ...wrapping import when_imported
from .. import non_finite, step_counters
from ..data import pipeline_batches
from ..training import pipeline_stages, trained_models
from . import process_groups, user_collectives
from .collective_log import GroupLog

_HOOK_ID = 0xDD9E9E0
_TAKES_OUTPUTS_FIRST = ("all_gather", "all_to_all", "reduce_scatter", "gather", "scatter")
_reduce_op_by_thread: dict[int, str] = {}  # for the collective that the thread is issuing
# These two are caches, because pybind11 is slow to find the name of an enum's member.
_operation_names: dict[int, str | None] = {}
_reduce_op_names: dict[int, str] = {}


def _log_collective(log: GroupLog, name: str, inputs: list[Any], outputs: list[Any], reduce: str, root: int) -> None:
    frame = step_counters.state.backward_caller or stack_frames.caller_frame()
    if name == "barrier" or not (inputs or outputs):
        log.write(frame, name)
        return
    first_tensor = (outputs if name == "scatter" or not inputs else inputs)[0]
    size = 0
    if name != "all_to_all":
        for tensor in outputs if name in SIZED_BY_OUTPUTS else inputs:
            size += tensor.numel() * tensor.element_size()
    site = log.write(frame, name, first_tensor.dtype, first_tensor.shape, size, reduce, root)
    if site and site.torch_call == "backward" and trained_models.wrapped_models:
        if non_finite.state.is_checking_gradients:
            call_safely(non_finite.on_gradient_bucket, first_tensor)
    elif site and (site.torch_call == "backward" or site.torch_call not in DDP_AND_FSDP_CALLS):
        call_safely(user_collectives.on_collective, log, site, name, first_tensor, reduce)


def _pre_hook(log: GroupLog, call: Any) -> None:
    number = int(call.name)
    if number not in _operation_names:
        _operation_names[number] = canonical_collective_name(call.name.name)
    operation = _operation_names[number]
    if operation:
        inputs = call.input_tensors
        outputs = call.output_tensors if operation in SIZED_BY_OUTPUTS or not inputs else []
        _log_collective(log, operation, inputs, outputs, _reduce_op_by_thread.pop(_thread.get_ident(), ""), call.root)


def _register_hook(group: Any, log: GroupLog) -> None:
    group.register_pre_hook(_HOOK_ID, functools.partial(call_safely, _pre_hook, log))


def _reduce_op_name(args: Any, kwargs: Any) -> str:
    options = kwargs.get("opts", kwargs.get("op", args[-1] if args else None))
    reduce_op = getattr(options, "reduceOp", options)
    if type(reduce_op).__name__ not in ("ReduceOp", "RedOpType"):
        return ""
    member = getattr(reduce_op, "op", reduce_op)
    number = int(member)
    if number not in _reduce_op_names:
        _reduce_op_names[number] = member.name
    return _reduce_op_names[number]


@uses_no_tensor
def _note_reduce_op(group: Any, *args: Any, **kwargs: Any) -> None:
    if id(group) in process_groups.logs_by_id:
        _reduce_op_by_thread[_thread.get_ident()] = _reduce_op_name(args, kwargs)


def _forget_reduce_op(*_: Any, **__: Any) -> None:
    _reduce_op_by_thread.pop(_thread.get_ident(), None)


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, sys.modules["torch"].Tensor) else []


def _before_method(operation: str, group: Any, /, *args: Any, **kwargs: Any) -> None:
    if log := process_groups.logs_by_id.get(id(group)):
        first, second = _tensors_in(args[:1]), _tensors_in(args[1:2])
        inputs, outputs = (second, first) if operation in _TAKES_OUTPUTS_FIRST else (first, [])
        options = kwargs.get("opts", kwargs.get("root", args[-1] if args else None))
        root = options if type(options) is int else getattr(options, "rootRank", -1)
        _log_collective(log, operation, inputs, outputs, _reduce_op_name(args, kwargs), root)


def _before_send_or_recv(*_: Any, **__: Any) -> None:
    step_counters.state.progress_events += 1
    if not pipeline_stages.state.is_in_schedule:
        user_collectives.state.has_point_to_point = True
        pipeline_batches.on_transfer()


def _observe_collectives(_: Any) -> None:
    has_hooks = patch_table.COLLECTIVE_PRE_HOOK.get()
    if has_hooks:
        process_groups.on_group_created.add(_register_hook)
        process_groups.on_group_destroyed.add(lambda group: group.unregister_pre_hook(_HOOK_ID))
    for operation, patch in patch_table.COLLECTIVES.items():
        if not has_hooks:
            patch.observe(before=functools.partial(_before_method, operation))
        elif operation in ("all_reduce", "reduce", "reduce_scatter"):
            patch.observe(before=_note_reduce_op, failed=_forget_reduce_op)


def install() -> None:
    patch_table.COLLECTIVE_PRE_HOOK.require(__name__)
    patch_table.SEND_OR_RECV.observe(before=_before_send_or_recv)
    when_imported(patch_table.DISTRIBUTED, _observe_collectives)
