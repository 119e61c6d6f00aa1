"""Counts what makes and moves gradients: backward passes, DDP's forwards, and collectives called from Python."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .patching import observe, when_imported

_MOVES_DATA = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|gather|scatter|broadcast|send|recv)")
_ALL_REDUCE = re.compile(r"all_?reduce")


@dataclass
class CommCounters:
    backwards: int = 0
    reducing_forwards: Counter[int] = field(default_factory=Counter)  # by the id of each parameter
    exchanged: int = 0  # numbers, since the first backward
    exchanged_by_last_backward: int = 0
    partitioned: bool = False  # it gathers, broadcasts or sends tensors, as ranks that each own a part of a model do


seen = CommCounters()


def _count_backward(*_: Any, **__: Any) -> None:
    seen.backwards += 1
    seen.exchanged_by_last_backward = seen.exchanged


def _count_forward(ddp: Any, *_: Any, **__: Any) -> None:
    if sys.modules["torch"].is_grad_enabled() and ddp.require_backward_grad_sync:
        seen.reducing_forwards.update(map(id, ddp.module.parameters()))


def _size(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return sum(map(_size, value))
    return value.numel() if isinstance(value, sys.modules["torch"].Tensor) else 0


def _count_all_reduce(*arguments: Any, **keywords: Any) -> None:
    if seen.backwards:
        seen.exchanged += max(map(_size, [*arguments, *keywords.values()]), default=0)


def _count_transfer(*arguments: Any, **keywords: Any) -> None:
    before = seen.exchanged
    _count_all_reduce(*arguments, **keywords)
    seen.partitioned |= seen.exchanged - before > 1  # one number is a flag


def _watch_autograd(module: Any) -> None:
    for name in ("backward", "grad"):
        observe(module, name, before=_count_backward)


def _watch_wrappers(module: Any) -> None:
    kind = module.DistributedDataParallel
    # replicate() calls the inner method alone.
    observe(kind, "_pre_forward" if hasattr(kind, "_pre_forward") else "forward", before=_count_forward)


def _watch_exchanges(owner: Any) -> None:
    for name in filter(_MOVES_DATA.match, dir(owner)):
        if callable(getattr(owner, name)):
            observe(owner, name, before=_count_all_reduce if _ALL_REDUCE.match(name) else _count_transfer)


def install() -> None:
    when_imported("torch.autograd", _watch_autograd)
    when_imported("torch.nn.parallel.distributed", _watch_wrappers)
    when_imported("torch.distributed.distributed_c10d", lambda module: _watch_exchanges(module.ProcessGroup))
    when_imported("torch.distributed._functional_collectives", _watch_exchanges)
