"""Fingerprints of the samples in a batch, which may be on any device."""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Mapping
from typing import Any, Iterable, Iterator

from ... import safe_introspection
from ...checksums import is_plain

_VALUES_PER_ROW = 128
_MAX_PARTS = 16
_MAX_ROWS = 4096


def _members(batch: Any) -> Iterable[Any]:
    """Through the built-in types' own methods, since a subclass's may load or augment."""
    if safe_introspection.is_a(batch, dict):
        return dict.values(batch)
    if safe_introspection.is_a(batch, (list, tuple)):
        return list.__iter__(batch) if safe_introspection.is_a(batch, list) else tuple.__iter__(batch)
    is_a_record = safe_introspection.is_a(batch, Mapping) or hasattr(type(batch), "__dataclass_fields__")
    return safe_introspection.attributes(batch).values() if is_a_record else ()


def parts_of(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Each plain tensor, and each list of strings."""
    if safe_introspection.is_a(batch, sys.modules["torch"].Tensor):
        if is_plain(batch) and batch.dim() and batch.numel() and not batch.is_complex():
            yield batch
    elif type(batch) in (list, tuple) and batch and all(safe_introspection.is_a(item, str) for item in batch):
        yield batch
    elif depth < 4:
        for part in itertools.islice(_members(batch), _MAX_PARTS):
            yield from parts_of(part, depth + 1)


def volume_of(batch: Any) -> int:
    return max((part.numel() for part in parts_of(batch) if hasattr(part, "numel")), default=0)


def _as_integers(part: Any) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(part, torch.Tensor):
        return torch.tensor([[zlib.crc32(str.encode(item, errors="replace"))] for item in part], device="cpu")
    rows = part.detach()[:_MAX_ROWS]
    rows = rows.reshape(len(rows), -1)
    rows = rows[:, :: (rows.shape[1] // _VALUES_PER_ROW) | 1]
    return (rows.float() * 2**24).long() if rows.is_floating_point() else rows.to(torch.long, copy=True)


class Rows:
    """A copy of a few values of each sample, which stays on its device until it is read."""

    def __init__(self, batch: Any) -> None:
        parts = list(itertools.islice(parts_of(batch), _MAX_PARTS))
        lengths = [len(part) for part in parts]
        length = max(lengths, key=lengths.count, default=0)  # a mask or a table may go along with the batch
        self.count = min(length, _MAX_ROWS)
        self.columns = [_as_integers(part[:_MAX_ROWS]) for part in parts if len(part) == length]

    def fingerprints(self, answers: Iterator[list[int]]) -> list[int]:
        """Takes the values that were read of its columns."""
        columns = [(next(answers), column.shape[1]) for column in self.columns]
        return [
            hash(tuple(tuple(values[row * width : (row + 1) * width]) for values, width in columns)) % 2**48
            for row in range(self.count)
        ]
