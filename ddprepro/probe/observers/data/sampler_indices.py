"""The indices that a loader takes from its sampler. With workers, that is some batches ahead of what it gives."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

from ... import safe_introspection
from ...patching import observe, stop_observing, when_imported
from ...topics import Topic
from ..training import object_origins

TOPIC = Topic.SAMPLER_INDICES
_MAX_AHEAD = 1024


def queue_of(iterator: Any) -> deque[Any]:
    queue: deque[Any] = object_origins.notes_on(iterator).setdefault("indices", deque())
    return queue


def as_numbers(batch: Any) -> list[int]:
    are_numbers = type(batch) is list and all(map(safe_introspection.is_integer, batch))
    return list(map(int, batch)) if are_numbers else []


def _took(batch: Any, iterator: Any) -> None:
    if len(queue_of(iterator)) < _MAX_AHEAD:
        queue_of(iterator).append(list(batch) if type(batch) is list else None)


def _starting_again(iterator: Any, *_: Any, **__: Any) -> None:
    queue_of(iterator).clear()


def stop() -> None:
    stop_observing(sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter, "_next_index")


def _watch(module: Any) -> None:
    observe(module._BaseDataLoaderIter, "_next_index", after=_took)
    if hasattr(module._BaseDataLoaderIter, "_reset"):
        observe(module._BaseDataLoaderIter, "_reset", before=_starting_again)


def install() -> None:
    when_imported("torch.utils.data.dataloader", _watch)
