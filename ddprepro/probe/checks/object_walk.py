"""A bounded walk through what multiprocessing's pickler would send, naming each object on the way."""

from __future__ import annotations

import inspect
import io
import sys
import time
from collections import deque
from typing import Any, Iterator

_ATOMS = {type(None), bool, int, float, complex, str, bytes, bytearray}
_MOST_OBJECTS = 200_000
_MOST_SECONDS = 10.0
_MOST_CULPRITS = 200
_ITEMS_PER_TURN = 100
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Node:
    __slots__ = ("label", "parent", "problem", "value")

    def __init__(self, value: Any, label: str, parent: Node | None) -> None:
        self.value, self.label, self.parent, self.problem = value, label, parent, ""

    @property
    def path(self) -> str:
        labels, node = [self.label], self.parent
        while node:
            labels.append(node.label)
            node = node.parent
        return "".join(reversed(labels))


def _pieces(value: Any) -> list[Any]:
    """What the real pickler takes this one object apart into. Raises what that pickler raises."""
    pieces: list[Any] = []

    class OneLevel(sys.modules["multiprocessing.reduction"].ForkingPickler):  # type: ignore[misc]
        def persistent_id(self, piece: Any) -> int | None:
            if piece is value or type(piece) in _ATOMS:
                return None
            pieces.append(piece)
            return 0

    OneLevel(io.BytesIO()).dump(value)
    return pieces


def _attributes(state: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if name in _MODULE_TABLES and isinstance(value, dict):
            yield from _attributes(value)
        else:
            yield f"[{name}]" if str(name).isdigit() else f".{name}", value


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in dict.items(value):
            yield f"[{key!r}]" if type(key) in _ATOMS else "[...]", item
            yield " (a key)", key
    elif isinstance(value, (list, tuple)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, (set, frozenset)):
        yield from ((" (a member)", item) for item in value)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    yield from _items(value)
    if type(value) in (dict, list, tuple, set, frozenset):
        return
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and not value.is_cuda and (value.is_leaf or not value.requires_grad):
        return  # it would be accepted, at the cost of moving it to shared memory
    if inspect.ismethod(value):
        yield ".__self__", value.__self__
        return
    for piece in _pieces(value):
        for part in piece if type(piece) is tuple else [piece]:  # arguments, or the state of a class with slots
            yield from _attributes(part) if type(part) is dict else [("", part)]


def find_unpicklable(roots: list[tuple[str, Any]]) -> tuple[list[Node], bool]:
    """The objects that the pickler refuses, and whether the walk saw everything."""
    deadline = time.monotonic() + _MOST_SECONDS
    seen: dict[int, Any] = {}  # holds each object, so that no id is used twice
    culprits: list[Node] = []
    # Containers take turns, so that a huge one does not use up the budget before its neighbours are seen.
    turns: deque[tuple[Node | None, Iterator[tuple[str, Any]]]] = deque([(None, iter(roots))])
    while turns and len(seen) < _MOST_OBJECTS and len(culprits) < _MOST_CULPRITS and time.monotonic() < deadline:
        parent, children = turns.popleft()
        try:
            for _ in range(_ITEMS_PER_TURN):
                label, value = next(children)
                if type(value) not in _ATOMS and id(value) not in seen:
                    seen[id(value)] = value
                    turns.append((Node(value, label, parent), _children(value)))
            turns.append((parent, children))
        except StopIteration:
            pass
        except Exception as error:
            if parent:
                parent.problem = f"{type(error).__name__}: {error}"
                culprits.append(parent)
    return culprits, not turns
