"""Splitting work into disjoint parts of about equal cost."""

import re
from typing import TypeVar

from ddprepro.errors import UsageError

T = TypeVar("T")


def parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard takes I/N with I from 1 to N, such as 1/4, not '{text}'")
    return int(parts[1]), int(parts[2])


def take_shard(items: list[T], costs: list[float], index: int, count: int) -> list[T]:
    """A run of neighbouring items, so that a shard of a matrix builds few environments."""
    share, before, taken = sum(costs) / count, 0.0, []
    for item, cost in zip(items, costs, strict=True):
        if min(int((before + cost / 2) / share), count - 1) == index - 1:
            taken.append(item)
        before += cost
    return taken
