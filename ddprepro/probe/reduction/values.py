"""Logs which statements of an instrumented script run, and writes the values of its expressions as source code.

`reduce` adds the calls of `ran` and `value` to a copy of the script. See reduce/observation.py.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections import Counter
from types import FunctionType
from typing import Any

from ..event_log import append_json, scratch_file

LOG = "values"  # Each line is a list of the node's number, one of the kinds below, and source code.
RAN, LITERAL, OTHER = "ran", "literal", "other"
# An activation is a tensor that requires a gradient. TENSOR is one that cannot be generated.
DATA, ACTIVATION, TENSOR = "data", "activation", "tensor"
_MAX_EVALUATIONS = 200
_MAX_ITEMS = 24
_MAX_LITERAL_CHARACTERS = 600
_MAX_SAMPLES = 4096
_MAX_ELEMENTS = 10**7
_evaluations: Counter[int] = Counter()
_logged: set[tuple[int, str, str]] = set()
_non_literals: set[int] = set()


class _NoSource(Exception):
    """A value cannot be written as source code."""


def _container(item: Any, describe: Any) -> str:
    if type(item) not in (list, tuple, dict) or len(item) > _MAX_ITEMS:
        raise _NoSource
    if isinstance(item, dict):
        return "{" + ", ".join(f"{_literal(key)}: {describe(entry)}" for key, entry in item.items()) + "}"
    entries = ", ".join(map(describe, item))
    return f"[{entries}]" if isinstance(item, list) else f"({entries}{',' if len(item) == 1 else ''})"


def _literal(item: Any) -> str:
    if type(item) is str:
        return json.dumps(item, ensure_ascii=False)
    if item is None or type(item) in (bool, int) or (type(item) is float and math.isfinite(item)):
        return repr(item)
    return _container(item, _literal)


def _random_tensor(tensor: Any) -> str:
    """Return the code of a random tensor that has the same shape and dtype, and a similar range of values."""
    torch = sys.modules["torch"]
    if not tensor.numel() or tensor.dtype.is_complex:
        raise _NoSource
    shape = _literal(tuple(tensor.shape))
    options = "" if tensor.dtype in (torch.float32, torch.int64) else f", dtype={tensor.dtype}"
    options += "" if tensor.device.type == "cpu" else f', device="{tensor.device.type}"'
    if not tensor.is_floating_point():
        return f"torch.randint({max(int(tensor.to(torch.int64).max()) + 1, 2)}, {shape}{options})"
    function = "rand" if tensor.min() >= 0 and tensor.max() <= 1 else "randn"
    return f"torch.{function}({shape.strip('(,)') or '()'}{options})"


def _generated(item: Any, in_dataset: bool = False) -> str:
    torch = sys.modules["torch"]
    if type(item) is torch.Tensor and not item.requires_grad:
        return _random_tensor(item)
    if in_dataset and type(item) in (int, float):
        return f"{type(item)(0)}"
    if type(item).__name__ in ("ndarray", "memmap") and item.size <= _MAX_ELEMENTS:
        return f"{_random_tensor(torch.from_numpy(item.copy()))}.numpy()"
    is_long_list = type(item) is list and len(item) > _MAX_ITEMS and type(item[0]) not in (int, float)
    if (isinstance(item, torch.utils.data.Dataset) or is_long_list) and not in_dataset:
        return f"[{_generated(item[0], in_dataset=True)} for _ in range({min(len(item), _MAX_SAMPLES)})]"
    if not item:
        raise _NoSource
    return _container(tuple(item) if type(item) is list else item, lambda entry: _generated(entry, in_dataset))


def _describe(item: Any) -> tuple[str, str]:
    if type(item) in (type, FunctionType) and item.__module__ in ("__main__", "__mp_main__"):
        return (LITERAL, item.__name__) if item.__name__ == item.__qualname__ else (OTHER, "")  # as from a registry
    with contextlib.suppress(Exception):
        code = _literal(item)
        return (LITERAL, code) if len(code) <= _MAX_LITERAL_CHARACTERS else (OTHER, "")
    with contextlib.suppress(Exception):  # A dataset runs the user's code, which may raise anything.
        if type(item) is sys.modules["torch"].Tensor and item.requires_grad:
            return ACTIVATION, _random_tensor(item.detach())
        return DATA, _generated(item)
    return TENSOR if "torch" in sys.modules and sys.modules["torch"].is_tensor(item) else OTHER, ""


def _log(*entry: Any) -> None:
    if entry not in _logged:
        _logged.add(entry)
        append_json(scratch_file(LOG), entry)


def ran(number: int) -> None:
    _log(number, RAN, "")


def value(number: int, item: Any) -> Any:
    """Log the first value of an expression, and its later values for as long as they are literals."""
    _evaluations[number] += 1
    if number not in _non_literals and _evaluations[number] <= _MAX_EVALUATIONS:
        _non_literals.add(number)  # Reading a dataset may evaluate the same expression again.
        kind, code = _describe(item)
        if kind == LITERAL:
            _non_literals.discard(number)
        _log(number, kind, code)
    return item
