"""Queues the indices that a DataLoader takes from its sampler. With workers, it takes them some batches ahead."""

from __future__ import annotations

from collections import deque
from typing import Any

from ... import patch_table
from ...safe_introspection import is_integer
from ..training.object_origins import ObjectMap

_MAX_QUEUED_BATCHES = 1024
_queues: ObjectMap[deque[Any]] = ObjectMap()


def queue_of(iterator: Any) -> deque[Any]:
    return _queues.setdefault(iterator, deque())


def as_integers(indices: Any) -> list[int]:
    return list(map(int, indices)) if type(indices) is list and all(map(is_integer, indices)) else []


def _after_next_index(indices: Any, iterator: Any) -> None:
    queue = queue_of(iterator)
    if len(queue) < _MAX_QUEUED_BATCHES:
        queue.append(list(indices) if type(indices) is list else None)


def install() -> None:
    patch_table.LOADER_NEXT_INDEX.observe(after=_after_next_index)
    patch_table.LOADER_RESET.observe(before=lambda iterator, *_, **__: queue_of(iterator).clear())
