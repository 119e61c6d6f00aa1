"""The settings of an optimizer's parameter groups, and the lines that set them."""

from __future__ import annotations

import sys
from typing import Any

from ... import safe_introspection, stack_frames, training_events
from ...checksums import is_plain
from ...patching import observe, when_imported
from ...protocol import Frame, Hyperparameter
from ...topics import Topic
from ..training import object_origins

TOPIC = Topic.HYPERPARAMETERS
_MAX_GROUPS = 32


def _as_text(value: Any) -> str | None:
    """Six digits, since rounding is no fault. None for what is no setting, or would need a read of a device."""
    if type(value) in (tuple, list):
        parts = [_as_text(part) for part in value[:4]]
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if is_plain(value):
        return _as_text(value.item()) if value.device.type == "cpu" and value.numel() == 1 else None
    if type(value) is bool:
        return str(value)
    if safe_introspection.is_a(value, float):  # such as numpy's
        return float.__format__(value, ".6g")
    return int.__format__(value, ".6g") if safe_introspection.is_a(value, int) else None


def _note_changes(optimizer: Any, keys: Any, at: Frame | None, by_scheduler: bool = False) -> dict[str, Hyperparameter]:
    """With no line given, a change is the program's own assignment."""
    known: dict[str, Hyperparameter] = object_origins.notes_on(optimizer).setdefault("settings", {})
    for key in keys:
        values = [
            text
            for group in safe_introspection.param_groups(optimizer)[:_MAX_GROUPS]
            if (text := _as_text(group.get(key)))
        ]
        values = values[:1] if len(set(values)) == 1 else values
        if values and (key not in known or known[key].values != values):
            position = at or _assignment(optimizer, key)
            known[key] = Hyperparameter(values, position, training_events.steps_taken(), by_scheduler)
    return known


def _assignment(optimizer: Any, key: str) -> Frame | None:
    notes = object_origins.notes_on(optimizer)
    if f"assigns {key}" not in notes:
        files = [frame.f_code.co_filename for frame in stack_frames.enclosing(sys._getframe())]
        lines = object_origins.lines_matching(rf"\[.{key}.\] *[-+*/]?=[^=]", [*files, *stack_frames.cell_names])
        notes[f"assigns {key}"] = lines[0] if len(lines) == 1 else None
    position: Frame | None = notes[f"assigns {key}"]
    return position


def _keys(optimizer: Any) -> list[str]:
    return [
        key
        for key in safe_introspection.attribute(optimizer, "defaults", ())
        if type(key) is str and key.isidentifier()
    ]


def of(optimizer: Any) -> dict[str, Hyperparameter]:
    return dict(_note_changes(optimizer, _keys(optimizer), None))


def _set_here(_: Any, optimizer: Any, *__: Any, **___: Any) -> None:
    _note_changes(optimizer, _keys(optimizer), stack_frames.user_position())


def _scheduling(scheduler: Any, *_: Any, **__: Any) -> None:
    if safe_introspection.param_groups(optimizer := safe_introspection.attribute(scheduler, "optimizer")):
        _note_changes(optimizer, ("lr",), None)


def _scheduled(_: Any, scheduler: Any, *__: Any, **___: Any) -> None:
    if safe_introspection.param_groups(optimizer := safe_introspection.attribute(scheduler, "optimizer")):
        _note_changes(optimizer, ("lr", "momentum", "betas"), stack_frames.user_position(), by_scheduler=True)


def _watch_optimizers(module: Any) -> None:
    for name in ("add_param_group", "load_state_dict"):
        observe(module.Optimizer, name, after=_set_here)


def _watch_schedulers(module: Any) -> None:
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and kind.__module__ == module.__name__ and "step" in vars(kind):
            observe(kind, "step", before=_scheduling, after=_scheduled)


def install() -> None:
    when_imported("torch.optim.optimizer", _watch_optimizers)
    when_imported("torch.optim.lr_scheduler", _watch_schedulers)
