"""Records the hyperparameters in an optimizer's parameter groups, and the lines that set them."""

from __future__ import annotations

import sys
from typing import Any, Iterable

from ... import patch_table, stack_frames, training_events
from ...checksums import is_readable
from ...protocol import Frame, Hyperparameter
from ...safe_introspection import attribute, is_instance, param_groups
from ..training.object_origins import ObjectMap, user_lines_matching

_MAX_GROUPS = 32
_known: ObjectMap[dict[str, Hyperparameter]] = ObjectMap()  # by optimizer
_assignments: ObjectMap[dict[str, Frame | None]] = ObjectMap()


def _as_text(value: Any) -> str | None:
    """Format a number with six digits, which hides rounding. Return None unless it is a number on the host."""
    if type(value) in (tuple, list):
        parts = [_as_text(part) for part in value[:4]]
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if is_readable(value):
        return _as_text(value.item()) if value.device.type == "cpu" and value.numel() == 1 else None
    if type(value) is bool:
        return str(value)
    if is_instance(value, float):  # NumPy's float64 is one too.
        return float.__format__(value, ".6g")
    return int.__format__(value, ".6g") if is_instance(value, int) else None


def _update(optimizer: Any, keys: Iterable[str], line: Frame | None, by_scheduler: bool = False) -> None:
    """Note the values that have changed. If no line is given, the user's code assigned them directly."""
    known, groups = _known.setdefault(optimizer, {}), param_groups(optimizer)[:_MAX_GROUPS]
    for key in keys:
        values = [text for group in groups if (text := _as_text(group.get(key)))]
        values = values[:1] if len(set(values)) == 1 else values
        if values and (key not in known or known[key].values != values):
            position = line or _find_assignment(optimizer, key)
            known[key] = Hyperparameter(values, position, training_events.state.steps, by_scheduler)


def _find_assignment(optimizer: Any, key: str) -> Frame | None:
    """Return the line such as `group["lr"] = ...`, if the user's code has exactly one."""
    assignments = _assignments.setdefault(optimizer, {})
    if key not in assignments:
        files = [frame.f_code.co_filename for frame in stack_frames.walk_stack(sys._getframe())]
        lines = user_lines_matching(rf"\[.{key}.\] *[-+*/]?=[^=]", [*files, *stack_frames.cell_names])
        assignments[key] = lines[0] if len(lines) == 1 else None
    return assignments[key]


def _keys(optimizer: Any) -> list[str]:
    return [key for key in attribute(optimizer, "defaults", ()) if type(key) is str and key.isidentifier()]


def current_values(optimizer: Any) -> dict[str, Hyperparameter]:
    _update(optimizer, _keys(optimizer), None)
    return dict(_known.get(optimizer) or {})


def _after_groups_change(_: Any, optimizer: Any, *__: Any, **___: Any) -> None:
    _update(optimizer, _keys(optimizer), stack_frames.user_frame())


def _before_scheduler_step(scheduler: Any, *_: Any, **__: Any) -> None:
    if param_groups(optimizer := attribute(scheduler, "optimizer")):
        _update(optimizer, ("lr",), None)


def _after_scheduler_step(_: Any, scheduler: Any, *__: Any, **___: Any) -> None:
    if param_groups(optimizer := attribute(scheduler, "optimizer")):
        _update(optimizer, ("lr", "momentum", "betas"), stack_frames.user_frame(), by_scheduler=True)


def install() -> None:
    patch_table.OPTIMIZER_ADD_PARAM_GROUP.observe(after=_after_groups_change)
    patch_table.OPTIMIZER_LOAD_STATE_DICT.observe(after=_after_groups_change)
    patch_table.SCHEDULER_STEP.observe(_before_scheduler_step, _after_scheduler_step)
