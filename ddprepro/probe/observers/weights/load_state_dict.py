"""Records the lines that load a state dict into a model or an optimizer."""

from __future__ import annotations

from typing import Any

from ... import patch_table, stack_frames
from ...protocol import Frame
from ...safe_introspection import named_parameters
from ..training import module_origins, trained_models
from ..training.object_origins import ObjectMap

loaded_at: ObjectMap[Frame | None] = ObjectMap()  # by TrainedModel or optimizer, since the last checked step


def _after_module_load(_: Any, module: Any, *__: Any, **___: Any) -> None:
    module_origins.record_load(module)
    models = trained_models.live_models()
    loaded = set(map(id, named_parameters(module).values())) if models else set()
    for model in models:
        if not loaded.isdisjoint(map(id, model.parameters().values())):
            loaded_at.set(model, stack_frames.user_frame())


def _after_optimizer_load(_: Any, optimizer: Any, *__: Any, **___: Any) -> None:
    loaded_at.set(optimizer, stack_frames.user_frame())


def install() -> None:
    patch_table.MODULE_LOAD_STATE_DICT.observe(after=_after_module_load)
    patch_table.OPTIMIZER_LOAD_STATE_DICT.observe(after=_after_optimizer_load)
