"""Checksums of the parameters after a step, for the harness to compare; and the names of unused ones."""

from __future__ import annotations

import re
from traceback import walk_tb
from typing import Any

from .. import failures, frames, training, wrappers
from ..checksums import checksum
from ..events import emit


def _is_sampled(step: int) -> bool:
    """Each of the first 8 steps, then 4 in each doubling, and at least every 512th. The same on every rank."""
    return step % min(512, 1 << max(0, step.bit_length() - 3)) == 0


def _why_ranks_may_differ(ddp: Any) -> str | None:
    if getattr(getattr(ddp, "_join_config", None), "enable", False):
        return "join() lets ranks take different numbers of steps"
    if any("post_localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ())):
        return "local SGD lets ranks differ"
    return None


def _after_step(optimizer: Any, _: int) -> None:
    for wrapper, ddp in wrappers.stepped_by(optimizer):
        wrapper.steps += 1
        if not _is_sampled(wrapper.steps):
            continue
        reason = _why_ranks_may_differ(ddp)
        if reason:
            emit("not_checked", topic="parameters", message=reason)
            continue
        ignored = getattr(ddp, "parameters_to_ignore", ())
        # A sharded parameter is a tensor subclass, whose sum could be a collective.
        plain = {
            name: parameter
            for name, parameter in ddp.module.named_parameters()
            if name not in ignored and type(parameter).__name__ == "Parameter"
        }
        wrapper.emit(
            "checksums",
            step=wrapper.steps,
            sums={name: checksum(parameter) for name, parameter in plain.items()},
            late=sorted({name for name, p in plain.items() if p.requires_grad} - set(wrapper.synchronised)),
            position=frames.user_position(),
            built_at=wrapper.position,
        )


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
    training.step_observers.append(_after_step)
    failures.exception_observers.append(_name_unused)
