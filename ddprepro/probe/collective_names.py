"""One name for each collective, of which torch has many spellings."""

from __future__ import annotations

import functools
import re

# The longer of two that begin alike comes first.
_OPERATIONS = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce", "broadcast", "gather", "scatter")
SIZED_BY_OUTPUTS = ("all_gather", "scatter")  # the inputs may rightly differ between ranks


@functools.lru_cache(256)
def operation_named(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower())
    if letters in ("barrier", "allreducebarrier"):
        return "barrier"
    return next((known for known in _OPERATIONS if letters.startswith(known.replace("_", ""))), None)
