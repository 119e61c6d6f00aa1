"""Records the line and the seed with which each module created its parameters, and the line that loaded them.

The facts are kept by module, because FSDP and tensor parallelism replace the parameters but keep the modules.
"""

from __future__ import annotations

import sys
from typing import Any

from ... import patch_table, stack_frames
from ...library_frames import is_library_file
from ...protocol import Frame, ModuleOrigin
from ...safe_introspection import named_modules
from .object_origins import ObjectMap

_MAX_ORIGINS = 32
_MAX_NAMES = 256  # for each origin
seeded_at: Frame | None = None  # A forked child inherits the generator, and so this line too.
_origins: ObjectMap[tuple[Frame | None, int, Frame | None]] = ObjectMap()  # by module
_loaded_at: ObjectMap[Frame | None] = ObjectMap()


def record(module: Any, created_at: Frame | None) -> None:
    _origins.set(module, (created_at, sys.modules["torch"].default_generator.initial_seed(), seeded_at))


def record_load(root: Any) -> None:
    position = stack_frames.user_frame()
    for _, module in named_modules(root):
        _loaded_at.set(module, position)


def origins_of(roots: dict[str, Any]) -> list[ModuleOrigin]:
    """Group the modules under these roots by their origin. The roots are given by the prefix of their names."""
    names: dict[tuple[Frame | None, int, Frame | None, Frame | None], list[str]] = {}
    for prefix, root in roots.items():
        for name, module in named_modules(root, prefix):
            if origin := _origins.get(module):
                names.setdefault((*origin, _loaded_at.get(module)), []).append(name)
    return [ModuleOrigin(each[:_MAX_NAMES], *origin) for origin, each in names.items()][:_MAX_ORIGINS]


def _after_manual_seed(*_: Any, **__: Any) -> None:
    global seeded_at
    seeded_at = stack_frames.user_frame()


def _after_set_rng_state(*_: Any, **__: Any) -> None:
    # Activation checkpointing restores the state in every step, which is not the user's seeding.
    if not is_library_file(stack_frames.caller_frame().f_code.co_filename):
        _after_manual_seed()


def install() -> None:
    patch_table.MANUAL_SEED.observe(after=_after_manual_seed)
    patch_table.SET_RNG_STATE.observe(after=_after_set_rng_state)
