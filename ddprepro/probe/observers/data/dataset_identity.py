"""Computes a checksum of a dataset, which tells whether an index means the same sample on each rank."""

from __future__ import annotations

import numbers
import os
import sys
import zlib
from types import FunctionType
from typing import Any

from ... import patch_table
from ...checksums import is_readable
from ...protocol import DatasetInfo
from ...safe_introspection import attribute, attributes, is_instance, is_integer, path_text
from ..training import object_origins

_MAX_ENTRIES = 32  # that are read of one column
_MAX_VALUES = 32  # that are read of one entry
_TOO_FEW_SAMPLES = 8
_MAX_DEPTH = 3
_lengths: object_origins.ObjectMap[int] = object_origins.ObjectMap()


def subsets_of(dataset: Any) -> list[Any]:
    """Return the nested Subsets, outermost first. A subclass with its own `__getitem__` ends the list."""
    subsets, getitem = [], sys.modules["torch.utils.data"].Subset.__getitem__
    while getattr(type(dataset), "__getitem__", None) is getitem and _are_integers(attribute(dataset, "indices")):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets


def _is_host_sequence(value: Any) -> bool:
    """Return True if the value can be indexed without reading a device or running the user's code."""
    if is_instance(value, sys.modules["torch"].Tensor):
        return is_readable(value) and value.device.type == "cpu"
    return type(value) in (list, tuple, range) or type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _are_integers(indices: Any) -> bool:
    if not _is_host_sequence(indices) or not len(indices):
        return False
    return is_integer(indices[0]) or (is_readable(indices[0]) and indices[0].numel() == 1)


def _scalar(value: Any) -> Any:
    """Return a number, a string or a path as a value whose repr runs none of the user's code, or else None."""
    if type(value) in (bytes, int, bool, float, complex):
        return value
    is_numpy_number = type(value).__module__ == "numpy" and is_instance(value, numbers.Number)
    return value if is_numpy_number else path_text(value)


def _summary(value: Any, depth: int = 0) -> Any:
    """Return a few of the plain values inside an entry of a dataset."""
    if depth < _MAX_DEPTH and type(value) is dict:
        return [_summary(part, depth + 1) for _, part in zip(range(_MAX_VALUES), value.values())]
    if not _is_host_sequence(value):
        return _scalar(value)
    if hasattr(value, "reshape"):
        flat = value.reshape(-1)
        return [_summary(item, _MAX_DEPTH) for item in flat[:: len(flat) // _MAX_VALUES | 1].tolist()]
    return [_summary(part, depth + 1) for part in value[:_MAX_VALUES]] if depth < _MAX_DEPTH else None


def _is_column(value: Any) -> bool:
    """Return True for a sequence that could have one entry for each sample, such as a list of files."""
    return _is_host_sequence(value) and getattr(value, "shape", None) != ()


def _after_len(length: int, value: Any) -> None:
    """Note a length that torch asked for. The probe cannot ask a dataset itself: `__len__` is the user's code."""
    if type(value) not in (list, tuple, range) and type(value).__weakrefoffset__:
        _lengths.set(value, length)


def dataset_size(dataset: Any) -> int | None:
    """Return the length of a dataset, if it can be read or torch has asked for it."""
    data, method = sys.modules["torch.utils.data"], getattr(type(dataset), "__len__", None)
    if _is_column(dataset) or is_readable(dataset):
        return len(dataset)
    if method is data.Subset.__len__:
        return dataset_size(attribute(dataset, "indices"))
    if method is data.TensorDataset.__len__:
        return dataset_size(attribute(dataset, "tensors", [None])[0])
    return _lengths.get(dataset)


def _evenly_spaced_entries(column: Any) -> list[Any]:
    return [_summary(column[index]) for index in range(0, len(column), len(column) // _MAX_ENTRIES | 1)]


def _named_globals(dataset: Any) -> list[Any]:
    """Return the global variables that the dataset's `__getitem__` uses."""
    method = getattr(type(dataset), "__getitem__", None)
    if type(method) is not FunctionType:
        return []
    # A dataset that asks for its rank may give another sample for the same index, so its checksum must differ.
    per_rank = [os.getpid()] if "get_rank" in method.__code__.co_names else []
    return per_rank + [method.__globals__[name] for name in method.__code__.co_names if name in method.__globals__]


class DatasetContents:
    """The parts of a dataset that can be read without running its code."""

    def __init__(self, root: Any, size: int) -> None:
        self._size = size
        self._columns: list[Any] = []  # the columns whose entries tell one sample from another
        self._scalars: list[Any] = []
        self._search(root, 0)

    def _search(self, owner: Any, depth: int) -> None:
        if _is_column(owner) and len(owner) >= self._size > _TOO_FEW_SAMPLES:
            entries = _evenly_spaced_entries(owner)
            if len(set(map(repr, entries))) > len(entries) * 0.9:
                self._columns.append(owner)
        elif type(owner) in (str, bytes) and len(owner) >= max(self._size, 4096):  # It is a text corpus.
            self._columns.append(owner)
        elif _scalar(owner) is not None:
            self._scalars.append(_scalar(owner))
        elif depth < _MAX_DEPTH and type(owner) in (list, tuple, dict):
            for _, part in zip(range(_MAX_VALUES), owner.values() if type(owner) is dict else owner):
                self._search(part, depth + 1)
        elif depth == 0 or (depth < _MAX_DEPTH and is_instance(owner, sys.modules["torch.utils.data"].Dataset)):
            for part in [*attributes(owner).values(), *_named_globals(owner)]:
                self._search(part, depth + 1)

    def checksum(self) -> int:
        entries = list(map(_evenly_spaced_entries, self._columns))
        return zlib.crc32(repr([self._scalars, *entries]).encode()) if entries else 0

    def entries(self, indices: list[int]) -> list[int]:
        """Return a checksum of each sample's entry in the dataset's list of files. Augmentation does not change it."""
        lists = [column for column in self._columns if type(column) is list and len(column) == self._size]
        if not lists or not all(0 <= index < self._size for index in indices):
            return []
        others = [_evenly_spaced_entries(column) for column in self._columns if type(column) is not list]
        seed = zlib.crc32(repr([self._scalars, others]).encode())
        return [zlib.crc32(repr([_summary(column[index]) for column in lists]).encode(), seed) for index in indices]


def root_dataset(dataset: Any) -> Any:
    subsets = subsets_of(dataset)
    return subsets[-1].dataset if subsets else dataset


def _longest_column(dataset: Any) -> int:
    """Estimate the size of a dataset whose length torch never asked for, as under a sampler of the user's own."""
    parts = [*attributes(dataset).values(), *_named_globals(dataset)]
    return max((len(part) for part in parts if _is_column(part)), default=0)


def describe_dataset(dataset: Any) -> DatasetInfo | None:
    subsets, root = subsets_of(dataset), root_dataset(dataset)
    size = dataset_size(root) or _longest_column(root)
    if not size:
        return None
    indices = [[int(index) for index in subset.indices[:: len(subset.indices) // 4096 | 1]] for subset in subsets]
    split = zlib.crc32(repr(indices).encode()) if subsets else 0
    split_at = object_origins.created_at.get(subsets[0]) if subsets else None
    return DatasetInfo(size, DatasetContents(root, size).checksum(), split, split_at)


def install() -> None:
    for patch in patch_table.LEN:
        patch.observe(after=_after_len)
