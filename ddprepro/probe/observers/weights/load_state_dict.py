"""Where a state was loaded into a model or an optimizer."""

from __future__ import annotations

from typing import Any

from ... import safe_introspection, stack_frames
from ...patching import observe, when_imported
from ...protocol import Frame
from ...topics import Topic
from ..training import object_origins
from ..training import trained_models

TOPIC = Topic.CHECKPOINT_LOADS


def take(model: trained_models.Model, optimizer: Any) -> tuple[Frame | None, Frame | None]:
    """The latest loads of weights and of state, since this was last asked."""
    return object_origins.notes_on(model).pop("loaded_at", None), object_origins.notes_on(optimizer).pop("loaded_at", None)


def _loaded_weights(_: Any, module: Any, *__: Any, **___: Any) -> None:
    living = trained_models.living()
    loaded = set(map(id, safe_introspection.named_parameters(module).values())) if living else set()
    for model in living:
        if not loaded.isdisjoint(map(id, model.parameters().values())):
            object_origins.notes_on(model)["loaded_at"] = stack_frames.user_position()


def _loaded_state(_: Any, optimizer: Any, *__: Any, **___: Any) -> None:
    object_origins.notes_on(optimizer)["loaded_at"] = stack_frames.user_position()


def install() -> None:
    when_imported("torch.nn.modules.module", lambda m: observe(m.Module, "load_state_dict", after=_loaded_weights))
    when_imported("torch.optim.optimizer", lambda m: observe(m.Optimizer, "load_state_dict", after=_loaded_state))
