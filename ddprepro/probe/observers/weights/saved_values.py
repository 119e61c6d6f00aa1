"""Summarises a value of a distributed checkpoint, so that the harness can compare it between ranks."""

from __future__ import annotations

import io
import math
import sys
import zlib
from typing import Any

from ...checksums import is_readable, local_shard, sum_of_bits
from ...protocol import SavedValue
from ...safe_introspection import is_instance, is_integer
from ..training import meshes

_MAX_DEPTH = 6
_MAX_ORDERED_VALUES = 8192


class UnreadableError(Exception):
    """The value could be read only by running the user's code, or by a collective."""


def _describe_tensor(tensor: Any) -> SavedValue:
    torch, values, placements = sys.modules["torch"], local_shard(tensor), meshes.placements_of(tensor)
    if not is_readable(values) or any(placement.is_partial() for placement in placements):
        raise UnreadableError
    coordinate = meshes.mesh_of(tensor.device_mesh).coordinate if placements else ()
    shard = ",".join(str(index) for index, placement in zip(coordinate, placements) if not placement.is_replicate())
    values = values.detach()
    if not values.is_floating_point():
        flat = values.reshape(-1)  # An RNG state has few values, whose order matters. A large tensor is only summed.
        data = repr((flat[:_MAX_ORDERED_VALUES].tolist(), sum_of_bits(flat).item())).encode()
        text = str(values.item()) if values.numel() == 1 and not placements else ""
        return SavedValue(zlib.crc32(data), "exact", shard, text)
    if values.element_size() == 1:  # torch cannot sum float8.
        raise UnreadableError
    dtype = torch.float32 if values.element_size() == 2 else None
    total, norm = (
        torch.stack([values.sum(dtype=dtype), torch.linalg.vector_norm(values, dtype=dtype)]).nan_to_num().tolist()
    )
    checksum = zlib.crc32(repr((total, norm)).encode())
    if values.numel() == 1 and not placements:
        return SavedValue(checksum, "scalar", text=f"{total:.6g}")
    return SavedValue(checksum, "floats", shard, "", total, norm * math.sqrt(torch.finfo(values.dtype).eps))


def _checksum(value: Any, depth: int) -> int:
    """Return a checksum of an object that the checkpoint pickles, if it consists of built-in types and arrays."""
    parts: Any = value
    if is_instance(value, sys.modules["torch"].Tensor):
        return _describe_tensor(value).checksum
    if depth < _MAX_DEPTH and is_instance(value, dict):
        parts = sorted(_checksum(item, depth + 1) for item in dict.items(value))
    elif depth < _MAX_DEPTH and type(value) in (list, tuple, set, frozenset):
        parts = [_checksum(item, depth + 1) for item in value]
        parts = parts if type(value) in (list, tuple) else sorted(parts)
    elif type(value).__module__ == "numpy" and not value.dtype.hasobject:
        parts = zlib.crc32(value.tobytes())
    elif type(value) is io.BytesIO:
        parts = zlib.crc32(value.getvalue())
    elif type(value) not in (int, float, bool, str, bytes, type(None), sys.modules["torch"].dtype):
        raise UnreadableError
    return zlib.crc32(ascii(parts).encode())


def describe(value: Any) -> SavedValue:
    """Return the summary of a value. It has the text of a number, but never that of a string."""
    if is_instance(value, sys.modules["torch"].Tensor):
        return _describe_tensor(value)
    if is_instance(value, float):
        return SavedValue(zlib.crc32(float.hex(value).encode()), "scalar", text=float.__format__(value, ".6g"))
    text = str(value) if is_integer(value) and abs(value) < 2**64 else ""
    return SavedValue(_checksum(value, 0), "scalar" if type(value) is str else "exact", text=text)
