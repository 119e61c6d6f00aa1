"""The buffers that a rank's early steps change, other than BatchNorm's."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
from types import FunctionType
from typing import Any

from ... import safe_introspection, stack_frames
from ...checksums import is_plain, sum_of_bits
from ...event_log import measure
from ...protocol import BufferChecksums, Frame
from ...topics import Topic
from ..training import deferred_reads
from ..training import object_origins
from ..training import checked_steps
from ..training import trained_models
from ..training.trained_models import Model

TOPIC = Topic.BUFFER_UPDATES
_MAX_NAMES = 8


def _mentions(module: Any, name: str) -> list[list[Frame]]:
    """The lines that name the buffer, in each of the module's own methods but those that set it up."""
    methods = [inspect.unwrap(one) for one in vars(type(module)).values() if safe_introspection.is_a(one, FunctionType)]
    codes = sorted((one.__code__ for one in methods if hasattr(one, "__code__")), key=lambda code: code.co_firstlineno)
    by_method: dict[str, list[Frame]] = {}
    for line in object_origins.lines_matching(rf"\.{re.escape(name)}\b", [code.co_filename for code in codes]):
        for code in codes:
            if code.co_name != "__init__" and any(number == line.line for _, number in dis.findlinestarts(code)):
                by_method.setdefault(code.co_name, []).append(line)
    return [lines for method, lines in by_method.items() if not re.search("reset|load", method)]


def _updated_at(module: Any, name: str) -> Frame | None:
    """None for a scratch value, which its method replaces before reading it, so that nothing can be lost."""
    own = rf"\.{re.escape(name)}\b(\.data)?"
    for lines in _mentions(module, name):
        if re.search(rf"{own}( = |\.copy_\(|\.fill_\()(?!.*{own}).*[^(,]$", lines[0].source):
            return None
        for line in lines:
            if re.search(rf"{own}(\[.*\])?(\.\w+_\(| *[-+*/]?=[^=])", line.source):
                return line
    return stack_frames.user_position()


def _write(model: Model, event: BufferChecksums, owners: dict[str, Any], answers: list[list[int]]) -> None:
    notes = object_origins.notes_on(model)
    before, checksums = notes.get("buffers", {}), {name: checksum for name, (checksum,) in zip(owners, answers)}
    notes["buffers"], lines = checksums, notes.setdefault("lines of buffers", {})
    for name in [name for name in checksums if before.get(name, checksums[name]) != checksums[name]][:_MAX_NAMES]:
        if name not in lines:
            lines[name] = _updated_at(owners[name], name.rpartition(".")[2])
        if lines[name]:
            event.checksums[name], event.updated_at[name] = checksums[name], lines[name]
    if event.checksums:
        measure(event)


def _sample(model: Model, _: Any) -> None:
    ddp = model.ddp()
    if model.steps > checked_steps.EARLY or safe_introspection.attribute(ddp, "buffer_hook") is not None:
        return
    norms = sys.modules["torch.nn.modules.batchnorm"]._NormBase
    others = [
        one for other in trained_models.wrapped.values() if other is not model for one in other.modules().values()
    ]
    passed_over = (
        {id(module) for one in others for _, module in safe_introspection.named_modules(one)} if model.loose else set()
    )
    owners, checksums = {}, []
    for start, outermost in model.modules().items():
        for prefix, module in safe_introspection.named_modules(outermost, start, passed_over):
            for name, buffer in (
                () if safe_introspection.is_a(module, norms) else safe_introspection.own_buffers(module, prefix)
            ):
                if is_plain(buffer) and name not in safe_introspection.attribute(ddp, "parameters_to_ignore", ()):
                    owners[name] = module
                    checksums.append(sum_of_bits(buffer))
    if owners:
        event = BufferChecksums(model.identity, model.steps, {}, {}, ddp is not None and bool(ddp.broadcast_buffers))
        deferred_reads.request((__name__, model), checksums, functools.partial(_write, model, event, owners))


def install() -> None:
    checked_steps.sample_observers.append(_sample)
