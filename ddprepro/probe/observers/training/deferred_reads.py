"""Collects small tensors that stay on their device until a checked step reads them all at once."""

from __future__ import annotations

from typing import Any, Callable, Hashable, List

from ... import device_reads
from ...callbacks import call_safely
from ...probe_state import probe_state

Receiver = Callable[[List[List[int]]], None]  # It is given the values of each tensor.
_requests: dict[Hashable, tuple[list[Any], Receiver]] = probe_state.container(dict)


def request(key: Hashable, tensors: list[Any], receiver: Receiver) -> None:
    """Ask for the values of integer or boolean tensors. This replaces any earlier request with the same key."""
    _requests[key] = tensors, receiver


def read_all() -> None:
    """Read the tensors of all requests, and call the receivers in the order of the requests."""
    requests = list(_requests.values())
    _requests.clear()
    values = iter(device_reads.read_together([tensor for tensors, _ in requests for tensor in tensors]))
    for tensors, receiver in requests:
        call_safely(receiver, [next(values) for _ in tensors])
