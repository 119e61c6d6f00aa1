"""Exact checksums of tensors, the same on every rank that has the same values."""

from __future__ import annotations

import sys
import zlib
from typing import Any

_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64", 16: "int64"}


def sum_of_bits(parameter: Any) -> Any:
    """A tensor with one number, left on the parameter's device."""
    torch = sys.modules["torch"]
    values = parameter.detach()
    if torch.__version__.startswith(("1.6.", "1.7.")):  # no view of another dtype
        return torch.tensor(zlib.crc32(values.cpu().contiguous().numpy().tobytes()))
    # Summing the bits as integers is exact, so it depends on no thread count or order of addition.
    integer = getattr(torch, _INTEGERS[values.element_size()])
    return values.view(integer).sum(dtype=integer)
