"""Maps torch's many spellings of each collective to one name."""

from __future__ import annotations

import functools
import re

# Where one name starts with another, the longer one comes first.
_OPERATIONS = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce", "broadcast", "gather", "scatter")
SIZED_BY_OUTPUTS = ("all_gather", "scatter")  # Their inputs may rightly differ in size between ranks.


@functools.lru_cache(256)
def canonical_collective_name(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower())
    if letters in ("barrier", "allreducebarrier"):
        return "barrier"
    return next((known for known in _OPERATIONS if letters.startswith(known.replace("_", ""))), None)
