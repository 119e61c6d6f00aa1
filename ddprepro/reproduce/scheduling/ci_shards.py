"""Splits cases into CI shards that take about the same time."""

import re
from typing import TypeVar

from ddprepro.errors import UsageError

T = TypeVar("T")


def parse_shard(text: str) -> tuple[int, int]:
    """Parse the value of --shard into (index, count)."""
    parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard takes I/N with I from 1 to N, such as 1/4, not '{text}'")
    return int(parts[1]), int(parts[2])


def take_shard(items: list[T], costs: list[float], index: int, count: int) -> list[T]:
    """Return the items of CI shard `index`, counted from 1.

    The items are consecutive, so that one CI shard of a matrix needs few environments.
    """
    cost_per_shard = sum(costs) / count
    cost_so_far = 0.0
    taken = []
    for item, cost in zip(items, costs, strict=True):
        if min(int((cost_so_far + cost / 2) / cost_per_shard), count - 1) == index - 1:
            taken.append(item)
        cost_so_far += cost
    return taken
