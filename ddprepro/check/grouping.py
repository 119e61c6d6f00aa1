"""A helper that splits a list into groups of items with equal keys."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return a list of items for each distinct key, in the order in which the keys first appear."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def outside_majority(ranks_and_keys: Iterable[tuple[int, Hashable]]) -> list[int]:
    """Return the ranks whose key is not that of most ranks, or no ranks if no key has more than half of them."""
    pairs = list(ranks_and_keys)
    largest = max(group_by(pairs, lambda pair: pair[1]), key=len, default=[])
    return [rank for rank, key in pairs if key != largest[0][1]] if 2 * len(largest) > len(pairs) else []
