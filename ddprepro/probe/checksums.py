"""Computes exact checksums of tensors, and tells which tensors are safe to read."""

from __future__ import annotations

import base64
import struct
import sys
import zlib
from typing import Any

from .safe_introspection import attribute

_LARGEST_PRIME_IN_32_BITS = 2**32 - 5
_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64", 16: "int64"}


def sum_of_bits(tensor: Any) -> Any:
    """Return a checksum that is equal for equal values. It is a tensor of one integer, on the same device."""
    torch = sys.modules["torch"]
    values = tensor.detach()
    if torch.__version__.startswith(("1.6.", "1.7.")):  # They cannot view a tensor as another dtype.
        return torch.tensor(zlib.crc32(values.cpu().contiguous().numpy().tobytes()))
    # Summing the bits as integers is exact, so the result does not depend on the order of the additions.
    integer = getattr(torch, _INTEGERS[values.element_size()])
    return (values.reshape(-1) if values.element_size() == 16 else values).view(integer).sum(dtype=integer)


def float_bits(floats: Any) -> Any:
    """Return the bits of a float32 tensor as integers, so that it can be read together with the checksums."""
    torch = sys.modules["torch"]
    if torch.__version__.startswith(("1.6.", "1.7.")):  # They cannot view a tensor as another dtype.
        return torch.from_numpy(floats.cpu().numpy().view("int32"))
    return floats.view(torch.int32)


def pack_base64(code: str, numbers: list[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}{code}", *numbers)).decode()


def packed_checksums(checksums: list[list[int]]) -> str:
    return pack_base64("I", [checksum % _LARGEST_PRIME_IN_32_BITS for (checksum,) in checksums])


def has_data(tensor: Any) -> bool:
    """Return False if a read would crash the process: FSDP resizes a storage to 0 while its tensor keeps its shape."""
    try:
        if not tensor.dim() and not tensor.storage_offset():  # This is the fast path for a loss.
            return bool(tensor.data_ptr())
        storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
        available = storage.size() * storage.element_size()
    except RuntimeError:  # A tensor inside vmap has no storage at all.
        return False
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return bool(available > last * tensor.element_size() or not tensor.numel())


def is_readable(tensor: Any) -> bool:
    """Return True for a tensor that is safe to read."""
    return is_plain_tensor(tensor) and has_data(tensor)


def is_plain_tensor(tensor: Any) -> bool:
    """Return True for a dense tensor on a real device. A subclass is not plain: its sum could be a collective."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if hasattr(tensor, "is_neg") and (tensor.is_conj() or tensor.is_neg()):
        return False
    return not (tensor.is_quantized or getattr(tensor, "is_nested", False) or tensor.device.type == "meta")


def local_shard(tensor: Any) -> Any:
    """Return this rank's shard of a DTensor. Any other tensor is returned as it is."""
    torch = sys.modules["torch"]
    return tensor if type(tensor) in (torch.Tensor, torch.nn.Parameter) else attribute(tensor, "_local_tensor", tensor)
