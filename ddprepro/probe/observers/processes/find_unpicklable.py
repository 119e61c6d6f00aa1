"""A bounded walk through what multiprocessing's pickler would send, naming each object on the way."""

from __future__ import annotations

import io
import sys
import time
from collections import deque
from types import CodeType, MethodType
from typing import Any, Iterator

from ... import safe_introspection

_ATOMS = {type(None), bool, int, float, complex, str, bytes, bytearray}
_MAX_OBJECTS = 200_000
_MAX_SECONDS = 10.0
_MAX_CULPRITS = 200
_ITEMS_PER_TURN = 100
# The pickler calls these. An object whose class has one of the user's is never given to it a second time.
_STATE_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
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
        if name in _MODULE_TABLES and safe_introspection.is_a(value, dict):
            yield from _attributes(value)
        else:
            yield f"[{name}]" if str(name).isdigit() else f".{name}", value


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    """Use the built-in types' own methods, since a subclass's are the program's code."""
    if safe_introspection.is_a(value, dict):
        for key, item in dict.items(value):
            yield f"[{key!r}]" if type(key) in _ATOMS else "[...]", item
            yield " (a key)", key
    for kind in (list, tuple, set, frozenset):
        if safe_introspection.is_a(value, kind):
            for index, item in enumerate(kind.__iter__(value)):
                yield f"[{index}]" if kind in (list, tuple) else " (a member)", item


def _strings_in(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset, CodeType):
            yield from _strings_in(getattr(constant, "co_consts", constant))


def chooses_own_state(value: Any) -> bool:
    """Return True if the user's code decides what is pickled of the object, so that the walk can only guess it."""
    return bool(safe_introspection.users_methods(type(value), _STATE_METHODS))


def _pickling_runs_user_code(value: Any) -> bool:
    names = [*_STATE_METHODS, "__getattribute__"]
    if not hasattr(type(value), "__getstate__"):  # as before Python 3.11
        names.append("__getattr__")
    if safe_introspection.is_a(value, (dict, list, tuple, set)):
        names += ["__iter__", "items"]
    return bool(safe_introspection.users_methods(type(value), names))


def _likely_state(value: Any) -> dict[str, Any]:
    """An attribute that `__getstate__` names in a string is one that it removes or replaces, as a rule."""
    methods = safe_introspection.users_methods(type(value), _STATE_METHODS)
    named = set(_strings_in(method.__code__ for method in methods))
    return {name: item for name, item in safe_introspection.attributes(value).items() if name not in named}


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is MethodType:
        yield ".__self__", value.__self__
        return
    yield from _items(value)
    if type(value) in (dict, list, tuple, set, frozenset):
        return
    is_tensor = "torch" in sys.modules and safe_introspection.is_a(value, sys.modules["torch"].Tensor)
    if is_tensor and not value.is_cuda and (value.is_leaf or not value.requires_grad):
        return  # it would be accepted, at the cost of moving it to shared memory
    if _pickling_runs_user_code(value):
        yield "", type(value)
        yield from _attributes(_likely_state(value))
        return
    for piece in _pieces(value):
        for part in piece if type(piece) is tuple else [piece]:  # arguments, or the state of a class with slots
            yield from _attributes(part) if type(part) is dict else [("", part)]


def find_unpicklable(roots: list[tuple[str, Any]]) -> tuple[list[Node], bool]:
    """The objects that the pickler refuses, and whether the walk saw everything."""
    deadline = time.monotonic() + _MAX_SECONDS
    seen: dict[int, Any] = {}  # holds each object, so that no id is used twice
    culprits: list[Node] = []
    # Containers take turns, so that a huge one does not use up the budget before its neighbours are seen.
    turns: deque[tuple[Node | None, Iterator[tuple[str, Any]]]] = deque([(None, iter(roots))])
    while turns and len(seen) < _MAX_OBJECTS and len(culprits) < _MAX_CULPRITS and time.monotonic() < deadline:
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
