"""Exact checksums of tensors, the same on every rank that has the same values."""

from __future__ import annotations

import base64
import struct
import sys
import zlib
from typing import Any

from .safe_introspection import attribute

_LARGEST_PRIME_IN_32_BITS = 2**32 - 5
_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64", 16: "int64"}


def sum_of_bits(parameter: Any) -> Any:
    """A tensor with one number, left on the parameter's device."""
    torch = sys.modules["torch"]
    values = parameter.detach()
    if torch.__version__.startswith(("1.6.", "1.7.")):  # no view of another dtype
        return torch.tensor(zlib.crc32(values.cpu().contiguous().numpy().tobytes()))
    # Summing the bits as integers is exact, so it depends on no thread count or order of addition.
    integer = getattr(torch, _INTEGERS[values.element_size()])
    return (values.reshape(-1) if values.element_size() == 16 else values).view(integer).sum(dtype=integer)


def packed(code: str, numbers: list[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}{code}", *numbers)).decode()


def packed_checksums(answers: list[list[int]]) -> str:
    return packed("I", [checksum % _LARGEST_PRIME_IN_32_BITS for (checksum,) in answers])


def has_data(tensor: Any) -> bool:
    """Return False if a read would crash the process: FSDP resizes a storage to 0 while its tensor keeps its shape."""
    try:
        if not tensor.dim() and not tensor.storage_offset():  # as a loss is, which is read in every step
            return bool(tensor.data_ptr())
        storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
        available = storage.size() * storage.element_size()
    except RuntimeError:  # a tensor inside vmap has no storage at all
        return False
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return bool(available > last * tensor.element_size() or not tensor.numel())


def is_plain(tensor: Any) -> bool:
    """Return True for a tensor that is safe to read."""
    return is_of_plain_kind(tensor) and has_data(tensor)


def is_of_plain_kind(tensor: Any) -> bool:
    """Return True for a dense tensor on a real device and of no subclass, which could make a collective of a sum."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if hasattr(tensor, "is_neg") and (tensor.is_conj() or tensor.is_neg()):
        return False
    return not (tensor.is_quantized or getattr(tensor, "is_nested", False) or tensor.device.type == "meta")


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, or else the tensor itself."""
    torch = sys.modules["torch"]
    return tensor if type(tensor) in (torch.Tensor, torch.nn.Parameter) else attribute(tensor, "_local_tensor", tensor)
