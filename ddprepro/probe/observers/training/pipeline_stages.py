"""Tracks this rank's stages of `torch.distributed.pipelining`, and the steps of their schedules."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ... import patch_table
from ...callbacks import Callbacks
from ...event_log import emit_once
from ...probe_state import probe_state
from ...protocol import PipelineStageCreated
from ...safe_introspection import attribute, named_parameters
from . import meshes


class _State:
    is_in_schedule = False

    def __init__(self) -> None:
        self.stages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


state = probe_state.section(_State)
on_stage_created: Callbacks[Callable[[], None]] = Callbacks()
# This is given the schedule's stages on this rank, its inputs, and its target.
before_schedule_step: Callbacks[Callable[[Any, Any, Any], None]] = Callbacks()


def stages_with(parameters: list[Any]) -> list[Any]:
    """Return the stages that hold any of these parameters."""
    ids = set(map(id, parameters))
    stages = list(state.stages.values())
    return [stage for stage in stages if not ids.isdisjoint(map(id, named_parameters(stage.submod).values()))]


def _after_stage_init(_: None, stage: Any, *__: Any, **___: Any) -> None:
    state.stages[id(stage)] = stage
    emit_once(PipelineStageCreated(stage.stage_index, stage.num_stages, list(meshes.ranks_of_group(stage.group))))
    on_stage_created.notify()


def _before_step(schedule: Any, /, *args: Any, target: Any = None, **kwargs: Any) -> None:
    state.is_in_schedule = True
    inputs = {name: value for name, value in kwargs.items() if name not in ("losses", "loss_kwargs", "target_mbs")}
    stages = attribute(schedule, "_stages") or [schedule._stage]
    before_schedule_step.notify(stages, (args, inputs), kwargs.get("target_mbs") if target is None else target)


def _after_step(*_: Any, **__: Any) -> None:
    state.is_in_schedule = False


def install() -> None:
    patch_table.PIPELINE_STAGE_INIT.observe(after=_after_stage_init)
    patch_table.PIPELINE_STEP.observe(_before_step, _after_step, failed=_after_step)
