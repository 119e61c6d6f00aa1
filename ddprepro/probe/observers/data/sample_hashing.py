"""Computes a fingerprint of each sample in a batch, which may be on any device."""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Mapping
from typing import Any, Callable, Hashable, Iterable, Iterator

from ...checksums import is_readable
from ...safe_introspection import attributes, is_instance
from ..training import deferred_reads

_VALUES_PER_ROW = 128
_MAX_PARTS = 16
_MAX_ROWS = 4096


def members(batch: Any) -> Iterable[Any]:
    """Return a container's members through the built-in type's own methods. A subclass's may load or augment data."""
    if is_instance(batch, dict):
        return dict.values(batch)
    if is_instance(batch, (list, tuple)):
        return list.__iter__(batch) if is_instance(batch, list) else tuple.__iter__(batch)
    is_record = is_instance(batch, Mapping) or hasattr(type(batch), "__dataclass_fields__")
    return attributes(batch).values() if is_record else ()


def batch_parts(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Yield each readable tensor and each list of strings in a batch."""
    if is_instance(batch, sys.modules["torch"].Tensor):
        if is_readable(batch) and batch.dim() and batch.numel() and not batch.is_complex():
            yield batch
    elif type(batch) in (list, tuple) and batch and all(is_instance(item, str) for item in batch):
        yield batch
    elif depth < 4:
        for part in itertools.islice(members(batch), _MAX_PARTS):
            yield from batch_parts(part, depth + 1)


def largest_numel(batch: Any) -> int:
    return max((part.numel() for part in batch_parts(batch) if hasattr(part, "numel")), default=0)


def _as_integers(part: Any) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(part, torch.Tensor):
        return torch.tensor([[zlib.crc32(str.encode(item, errors="replace"))] for item in part], device="cpu")
    rows = part.detach()[:_MAX_ROWS]
    rows = rows.reshape(len(rows), -1)
    rows = rows[:, :: (rows.shape[1] // _VALUES_PER_ROW) | 1]
    return (rows.float() * 2**24).long() if rows.is_floating_point() else rows.to(torch.long, copy=True)


class BatchExcerpt:
    """A copy of a few values of each sample, which stays on its device until it is read. Each row is one sample."""

    def __init__(self, batch: Any) -> None:
        parts = list(itertools.islice(batch_parts(batch), _MAX_PARTS))
        lengths = [len(part) for part in parts]
        length = max(lengths, key=lengths.count, default=0)  # A batch may also hold a mask or a table.
        self.count = min(length, _MAX_ROWS)
        self.columns = [_as_integers(part[:_MAX_ROWS]) for part in parts if len(part) == length]

    def fingerprints(self, values_read: Iterator[list[int]]) -> list[int]:
        """Return a fingerprint of each sample. The values that were read of `columns` are taken from the iterator."""
        columns = [(next(values_read), column.shape[1]) for column in self.columns]
        return [
            hash(tuple(tuple(values[row * width : (row + 1) * width]) for values, width in columns)) % 2**48
            for row in range(self.count)
        ]


def request_fingerprints(key: Hashable, batches: list[BatchExcerpt], receiver: Callable[[list[int]], None]) -> None:
    """Ask for one fingerprint of each whole batch, which depends on the order of its samples."""

    def receive(values: list[list[int]]) -> None:
        remaining = iter(values)
        receiver([hash(tuple(batch.fingerprints(remaining))) % 2**48 for batch in batches])

    deferred_reads.request(key, [column for batch in batches for column in batch.columns], receive)
