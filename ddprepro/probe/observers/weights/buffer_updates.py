"""Records the buffers that a rank's first steps change, apart from those of BatchNorm."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from types import FunctionType
from typing import Any, Iterator

from ... import patch_table, stack_frames
from ...checksums import is_readable, sum_of_bits
from ...event_log import log_measurement
from ...protocol import BufferChecksums, Frame
from ...safe_introspection import attribute, direct_buffers, is_instance, named_modules
from ..training import checked_steps, deferred_reads, trained_models
from ..training.object_origins import ObjectMap, user_lines_matching
from ..training.trained_models import TrainedModel

_MAX_BUFFERS = 8
_previous_checksums: ObjectMap[dict[str, int]] = ObjectMap()  # by model
_update_lines: ObjectMap[dict[str, Frame | None]] = ObjectMap()  # by model


def _lines_by_method(module: Any, name: str) -> list[list[Frame]]:
    """Return the lines that name the buffer in each method of the module, apart from methods that initialise it."""
    methods = [inspect.unwrap(member) for member in vars(type(module)).values() if is_instance(member, FunctionType)]
    codes = sorted((m.__code__ for m in methods if hasattr(m, "__code__")), key=lambda code: code.co_firstlineno)
    by_method: dict[str, list[Frame]] = {}
    for line in user_lines_matching(rf"\.{re.escape(name)}\b", [code.co_filename for code in codes]):
        for code in codes:
            if code.co_name != "__init__" and any(number == line.line for _, number in dis.findlinestarts(code)):
                by_method.setdefault(code.co_name, []).append(line)
    return [lines for method, lines in by_method.items() if not re.search("reset|load", method)]


def _line_that_updates(module: Any, name: str) -> Frame | None:
    """Return None if a method overwrites the buffer before it reads it, because no update can then be lost."""
    buffer = rf"\.{re.escape(name)}\b(\.data)?"
    for lines in _lines_by_method(module, name):
        if re.search(rf"{buffer}( = |\.copy_\(|\.fill_\()(?!.*{buffer}).*[^(,]$", lines[0].source):
            return None
        for line in lines:
            if re.search(rf"{buffer}(\[.*\])?(\.\w+_\(| *[-+*/]?=[^=])", line.source):
                return line
    return stack_frames.user_frame()


def _log_changed_buffers(
    model: TrainedModel, event: BufferChecksums, owners: dict[str, Any], values: list[list[int]]
) -> None:
    checksums = {name: checksum for name, (checksum,) in zip(owners, values)}
    previous = _previous_checksums.replace(model, checksums) or {}
    lines = _update_lines.setdefault(model, {})
    for name in [name for name in checksums if previous.get(name, checksums[name]) != checksums[name]][:_MAX_BUFFERS]:
        if name not in lines:
            lines[name] = _line_that_updates(owners[name], name.rpartition(".")[2])
        if lines[name]:
            event.checksums[name] = checksums[name]
            event.updated_at[name] = lines[name]
    if event.checksums:
        log_measurement(event)


def _modules_to_check(model: TrainedModel) -> Iterator[tuple[str, Any]]:
    """Yield the model's modules, apart from normalisation layers and from modules that belong to a wrapped model."""
    wrapped = trained_models.wrapped_models.values() if model.unwrapped else []
    roots = [root for other in wrapped for root in other.root_modules().values()]
    visited = {id(module) for root in roots for _, module in named_modules(root)}
    norm_class = patch_table.NORM_BASE.get()
    for root_name, root in model.root_modules().items():
        modules = named_modules(root, root_name, visited)
        yield from ((name, module) for name, module in modules if not is_instance(module, norm_class))


def _after_checked_step(model: TrainedModel, _: Any) -> None:
    ddp = model.ddp()
    if model.steps > checked_steps.EARLY_STEPS or attribute(ddp, "buffer_hook") is not None:
        return
    owners, checksums = {}, []
    for prefix, module in _modules_to_check(model):
        for name, buffer in direct_buffers(module, prefix):
            if is_readable(buffer) and name not in attribute(ddp, "parameters_to_ignore", ()):
                owners[name] = module
                checksums.append(sum_of_bits(buffer))
    if owners:
        event = BufferChecksums(model.model_id, model.steps, {}, {}, ddp is not None and bool(ddp.broadcast_buffers))
        receiver = functools.partial(_log_changed_buffers, model, event, owners)
        deferred_reads.request((__name__, model), checksums, receiver)


def install() -> None:
    patch_table.NORM_BASE.require(__name__)
    checked_steps.after_checked_step.add(_after_checked_step)
