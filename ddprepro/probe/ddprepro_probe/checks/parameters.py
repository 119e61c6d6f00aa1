"""Checksums of the parameters after a step, for the harness to compare; and the names of unused ones."""

from __future__ import annotations

import base64
import re
import struct
import weakref
import zlib
from traceback import walk_tb
from typing import Any

from .. import failures, frames, wrappers
from ..checksums import sum_of_bits
from ..events import emit, measure, publish
from . import readings, steps

_LARGEST_PRIME_IN_32_BITS = 2**32 - 5
_said: set[str] = set()
_logged_layouts: set[int] = set()
# Two for each wrapper, since a rank may be one sample ahead of its peers when the job ends.
_latest: weakref.WeakKeyDictionary[wrappers.Wrapper, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


def _why_ranks_may_differ(ddp: Any) -> str | None:
    if getattr(getattr(ddp, "_join_config", None), "enable", False):
        return "join() lets ranks take different numbers of steps"
    if any("post_localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ())):
        return "local SGD lets ranks differ"
    return None


def _log_layout(wrapper: wrappers.Wrapper, parameters: dict[str, Any]) -> int | None:
    """The names are logged once. Returns the number that stands for them, or None if there was no room."""
    late = sorted({name for name, p in parameters.items() if p.requires_grad} - set(wrapper.synchronised))
    names, late_names = "\n".join(parameters), "\n".join(late)
    layout = zlib.crc32(f"{names}\0{late_names}".encode())
    if layout in _logged_layouts or measure(wrapper.record("layout", layout=layout, names=names, late=late_names)):
        _logged_layouts.add(layout)
        return layout
    return None


def _store(wrapper: wrappers.Wrapper, record: dict[str, Any], sums: list[int]) -> None:
    packed = struct.pack(f"<{len(sums)}I", *(value % _LARGEST_PRIME_IN_32_BITS for value in sums))
    record["sums"] = base64.b64encode(packed).decode()
    # Of the samples between the doublings' own, and of those that a full log refuses, only the latest are kept.
    if record["step"] % steps.stride_at(record["step"]) or not measure(record):
        _latest[wrapper] = [*_latest.get(wrapper, [])[-1:], record]
        publish("checksums", [kept for records in _latest.values() for kept in records])


def _sample(wrapper: wrappers.Wrapper, ddp: Any) -> None:
    reason = _why_ranks_may_differ(ddp)
    if reason:
        if reason not in _said:
            _said.add(reason)
            emit("not_checked", topic="parameters", message=reason)
        return
    ignored = getattr(ddp, "parameters_to_ignore", ())
    # A sharded parameter is a tensor subclass, whose sum could be a collective.
    plain = {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if name not in ignored and type(parameter).__name__ == "Parameter"
    }
    layout = _log_layout(wrapper, plain)
    if layout is not None:
        record = wrapper.record(
            "checksums", step=wrapper.steps, layout=layout, position=frames.user_position(), built_at=wrapper.position
        )
        readings.request(wrapper, list(map(sum_of_bits, plain.values())), lambda sums: _store(wrapper, record, sums))


def _name_unused(error: BaseException) -> None:
    if "Expected to have finished reduction" not in str(error):
        return
    callers = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    listed = re.search(r"did not receive grad for rank \d+: ([\d ]+)", str(error))
    for wrapper, ddp in wrappers.living():
        if any(caller is ddp for caller in callers):
            if listed:
                names = [wrapper.synchronised[int(index)] for index in listed[1].split()]
            else:
                names = [name for name, p in ddp.module.named_parameters() if p.requires_grad and p.grad is None]
            emit("unused", names=names)


def install() -> None:
    steps.sample_observers.append(_sample)
    failures.exception_observers.append(_name_unused)
