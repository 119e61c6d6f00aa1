"""Numbers that wait on their device until a sampled step reads them all together."""

from __future__ import annotations

from typing import Any, Callable, Hashable

from ... import device_reads
from ...patching import notify

_waiting: dict[Hashable, tuple[list[Any], Callable[[list[list[int]]], None]]] = {}


def request(key: Hashable, numbers: list[Any], receive: Callable[[list[list[int]]], None]) -> None:
    """Replaces any earlier request with this key."""
    _waiting[key] = numbers, receive


def deliver() -> None:
    requests = list(_waiting.values())
    _waiting.clear()
    values = iter(device_reads.read_at_once([number for numbers, _ in requests for number in numbers]))
    for numbers, receive in requests:
        notify(receive, [next(values) for _ in numbers])
