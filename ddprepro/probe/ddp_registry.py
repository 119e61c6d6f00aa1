"""The DDP wrappers that this process has built."""

from __future__ import annotations

import itertools
import os
import sys
import weakref
from typing import Any, Callable

from . import safe_introspection, stack_frames
from .event_log import emit
from .patching import notify_all, observe, when_imported
from .protocol import DdpCreated, ModelId
from .topics import Topic

TOPIC = Topic.DDP_CONSTRUCTION
_numbers = itertools.count()


class Wrapper:
    def __init__(self, ddp: Any) -> None:
        self.reference = weakref.ref(ddp)
        self.position = stack_frames.user_position()
        parameters = safe_introspection.named_parameters(safe_introspection.wrapped_module(ddp))
        self.parameter_ids = set(map(id, parameters.values()))
        self.synchronised = [name for name, parameter in parameters.items() if parameter.requires_grad]
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        if hasattr(c10d, "get_process_group_ranks"):
            self.group = sorted(c10d.get_process_group_ranks(ddp.process_group))
        elif ddp.process_group is c10d.group.WORLD or ddp.process_group.size() == c10d.get_world_size():
            self.group = list(range(c10d.get_world_size()))
        else:
            self.group = sorted(c10d._pg_group_ranks[ddp.process_group])
        is_everyone = len(self.group) == c10d.get_world_size()
        self.identity = ModelId(next(_numbers), c10d.get_rank(), [] if is_everyone else self.group, len(self.group))


_wrappers: list[Wrapper] = []
new_observers: list[Callable[[Wrapper], None]] = []


def living() -> list[tuple[Wrapper, Any]]:
    pairs = [(wrapper, wrapper.reference()) for wrapper in _wrappers]
    return [(wrapper, ddp) for wrapper, ddp in pairs if ddp is not None]


def is_any_evaluating() -> bool:
    return any(
        not safe_introspection.attribute(safe_introspection.wrapped_module(ddp), "training", True)
        for _, ddp in living()
    )


def stepped_by(optimizer: Any) -> list[tuple[Wrapper, Any]]:
    stepped = []
    for wrapper in _wrappers:
        ddp = wrapper.reference()
        for group in safe_introspection.param_groups(optimizer) if ddp is not None else ():
            if not wrapper.parameter_ids.isdisjoint(map(id, group["params"])):
                stepped.append((wrapper, ddp))
                break
    return stepped


def _built(_: None, ddp: Any, *__: Any, **___: Any) -> None:
    if not _wrappers:
        emit(DdpCreated())
    _wrappers[:] = [*(wrapper for wrapper, _ in living()), Wrapper(ddp)]
    notify_all(new_observers, _wrappers[-1])


def install() -> None:
    os.register_at_fork(after_in_child=_wrappers.clear)
    when_imported(
        "torch.nn.parallel.distributed", lambda m: observe(m.DistributedDataParallel, "__init__", after=_built)
    )
