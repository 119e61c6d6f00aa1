"""What a loader's dataset is, so that ranks can tell whether an index means the same sample to each of them."""

from __future__ import annotations

import numbers
import os
import sys
import zlib
from types import FunctionType
from typing import Any

from ... import safe_introspection
from ...checksums import is_plain
from ...patching import observe
from ...protocol import DatasetInfo
from ..training import object_origins

_ENTRIES = 32
_VALUES = 32
_FEWEST = 8


def subsets_of(dataset: Any) -> list[Any]:
    """Outermost first. A subclass with its own __getitem__ may mean something else by its indices."""
    chain, subset = [], sys.modules["torch.utils.data"].Subset
    while getattr(type(dataset), "__getitem__", None) is subset.__getitem__ and _are_numbers(
        safe_introspection.attribute(dataset, "indices")
    ):
        chain.append(dataset)
        dataset = dataset.dataset
    return chain


def _is_on_the_host(value: Any) -> bool:
    """Whether it can be indexed at no cost, and without running any of the program's code."""
    if safe_introspection.is_a(value, sys.modules["torch"].Tensor):
        return is_plain(value) and value.device.type == "cpu"
    return type(value) in (list, tuple, range) or type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _are_numbers(indices: Any) -> bool:
    if not _is_on_the_host(indices) or not len(indices):
        return False
    return safe_introspection.is_integer(indices[0]) or (is_plain(indices[0]) and indices[0].numel() == 1)


def _scalar(value: Any) -> Any:
    """Return a number, a string or a path as a value whose repr runs none of the program's code; or else None."""
    if type(value) in (bytes, int, bool, float, complex):
        return value
    is_numpy_number = type(value).__module__ == "numpy" and safe_introspection.is_a(value, numbers.Number)
    return value if is_numpy_number else safe_introspection.path_text(value)


def _summary(value: Any, depth: int = 0) -> Any:
    if depth < 3 and type(value) is dict:
        return [_summary(part, depth + 1) for _, part in zip(range(_VALUES), value.values())]
    if not _is_on_the_host(value):
        return _scalar(value)
    if hasattr(value, "reshape"):
        flat = value.reshape(-1)
        return [_summary(one, 3) for one in flat[:: len(flat) // _VALUES | 1].tolist()]
    return [_summary(part, depth + 1) for part in value[:_VALUES]] if depth < 3 else None


def _is_column(value: Any) -> bool:
    return _is_on_the_host(value) and getattr(value, "shape", None) != ()


def _took_length(length: int, measured: Any) -> None:
    if type(measured) not in (list, tuple, range) and type(measured).__weakrefoffset__:
        object_origins.notes_on(measured)["length"] = length


def watch_lengths(data: Any) -> None:
    """A dataset's `__len__` is the program's code, so the probe notes what it returns when torch calls it."""
    for module in (data.sampler, data.distributed, data.dataset):
        module.len = len
        observe(module, "len", after=_took_length)


def size_of(dataset: Any) -> int | None:
    """Return the length of a dataset, if it can be read or torch has asked for it."""
    data, method = sys.modules["torch.utils.data"], getattr(type(dataset), "__len__", None)
    if _is_column(dataset) or is_plain(dataset):
        return len(dataset)
    if method is data.Subset.__len__:
        return size_of(safe_introspection.attribute(dataset, "indices"))
    if method is data.TensorDataset.__len__:
        return size_of(safe_introspection.attribute(dataset, "tensors", [None])[0])
    length: int | None = object_origins.noted(dataset, "length")
    return length


def _spaced(column: Any) -> list[Any]:
    return [_summary(column[index]) for index in range(0, len(column), len(column) // _ENTRIES | 1)]


def _named_globals(dataset: Any) -> list[Any]:
    method = getattr(type(dataset), "__getitem__", None)
    if type(method) is not FunctionType:
        return []
    # One that asks for its rank may give another sample for the same index.
    own = [os.getpid()] if "get_rank" in method.__code__.co_names else []
    return own + [method.__globals__[name] for name in method.__code__.co_names if name in method.__globals__]


class Contents:
    """What can be read of a dataset without running its code."""

    def __init__(self, root: Any, size: int) -> None:
        self._size = size
        self._columns: list[Any] = []  # those whose entries tell one sample from another
        self._rest: list[Any] = []
        self._search(root, 0)

    def _search(self, owner: Any, depth: int) -> None:
        if _is_column(owner) and len(owner) >= self._size > _FEWEST:
            entries = _spaced(owner)
            if len(set(map(repr, entries))) > len(entries) * 0.9:
                self._columns.append(owner)
        elif type(owner) in (str, bytes) and len(owner) >= max(self._size, 4096):  # a corpus, and not a path
            self._columns.append(owner)
        elif _scalar(owner) is not None:
            self._rest.append(_scalar(owner))
        elif depth < 3 and type(owner) in (list, tuple, dict):
            for _, part in zip(range(_VALUES), owner.values() if type(owner) is dict else owner):
                self._search(part, depth + 1)
        elif depth == 0 or (depth < 3 and safe_introspection.is_a(owner, sys.modules["torch.utils.data"].Dataset)):
            for part in [*safe_introspection.attributes(owner).values(), *_named_globals(owner)]:
                self._search(part, depth + 1)

    def checksum(self) -> int:
        return zlib.crc32(repr([self._rest, *map(_spaced, self._columns)]).encode()) if self._columns else 0

    def entries(self, indices: list[int]) -> list[int]:
        """A name for each sample that augmentation does not change: its entry in the dataset's list of files."""
        lists = [one for one in self._columns if type(one) is list and len(one) == self._size]
        if not lists or not all(0 <= index < self._size for index in indices):
            return []
        others = [_spaced(one) for one in self._columns if type(one) is not list]
        rest = zlib.crc32(repr([self._rest, others]).encode())
        return [zlib.crc32(repr([_summary(one[index]) for one in lists]).encode(), rest) for index in indices]


def root_of(dataset: Any) -> Any:
    subsets = subsets_of(dataset)
    return subsets[-1].dataset if subsets else dataset


def _longest_column(dataset: Any) -> int:
    """Estimate the size of a dataset whose length torch never asked for, as under a sampler of the user's own."""
    parts = [*safe_introspection.attributes(dataset).values(), *_named_globals(dataset)]
    return max((len(part) for part in parts if _is_column(part)), default=0)


def describe(dataset: Any) -> DatasetInfo | None:
    subsets, root = subsets_of(dataset), root_of(dataset)
    size = size_of(root) or _longest_column(root)
    if not size:
        return None
    spaced = [[int(index) for index in one.indices[:: len(one.indices) // 4096 | 1]] for one in subsets]
    split = zlib.crc32(repr(spaced).encode()) if subsets else 0
    return DatasetInfo(
        size, Contents(root, size).checksum(), split, object_origins.made_at(subsets[0]) if subsets else None
    )
