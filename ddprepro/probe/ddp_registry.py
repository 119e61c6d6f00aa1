"""Keeps track of the DistributedDataParallel wrappers that this process has created."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

from . import patch_table, stack_frames
from .callbacks import Callbacks
from .event_log import emit
from .probe_state import probe_state
from .protocol import DdpCreated, ModelId
from .safe_introspection import attribute, named_parameters, optimizer_parameters, wrapped_module


class DdpInfo:
    """The facts about one DDP wrapper at the time when it was created."""

    def __init__(self, ddp: Any, number: int, broadcasts: bool) -> None:
        self.broadcasts = broadcasts
        self.reference = weakref.ref(ddp)
        self.created_at = stack_frames.user_frame()
        parameters = named_parameters(wrapped_module(ddp))
        self.parameter_ids = set(map(id, parameters.values()))
        self.synchronised_names = [name for name, parameter in parameters.items() if parameter.requires_grad]
        c10d = sys.modules[patch_table.C10D]
        if hasattr(c10d, "get_process_group_ranks"):
            self.ranks = sorted(c10d.get_process_group_ranks(ddp.process_group))
        elif ddp.process_group is c10d.group.WORLD or ddp.process_group.size() == c10d.get_world_size():
            self.ranks = list(range(c10d.get_world_size()))
        else:
            self.ranks = sorted(c10d._pg_group_ranks[ddp.process_group])
        has_every_rank = len(self.ranks) == c10d.get_world_size()
        self.model_id = ModelId(number, c10d.get_rank(), [] if has_every_rank else self.ranks, len(self.ranks))


class _State:
    def __init__(self) -> None:
        self.wrappers: list[DdpInfo] = []
        self.created = 0


_state = probe_state.section(_State)
on_ddp_created: Callbacks[Callable[[DdpInfo], None]] = Callbacks()


def live_wrappers() -> list[tuple[DdpInfo, Any]]:
    pairs = [(info, info.reference()) for info in _state.wrappers]
    return [(info, ddp) for info, ddp in pairs if ddp is not None]


def is_any_in_eval_mode() -> bool:
    return any(not attribute(wrapped_module(ddp), "training", True) for _, ddp in live_wrappers())


def trained_by(optimizer: Any) -> list[tuple[DdpInfo, Any]]:
    parameter_ids = set(map(id, optimizer_parameters(optimizer)))
    return [(info, ddp) for info, ddp in live_wrappers() if info.parameter_ids & parameter_ids]


def _after_ddp_init(_: None, ddp: Any, *__: Any, init_sync: bool = True, **___: Any) -> None:
    if not _state.created:
        emit(DdpCreated())
    _state.wrappers = [*(info for info, _ in live_wrappers()), DdpInfo(ddp, _state.created, init_sync is True)]
    _state.created += 1
    on_ddp_created.notify(_state.wrappers[-1])


def install() -> None:
    patch_table.DDP_INIT.observe(after=_after_ddp_init)
