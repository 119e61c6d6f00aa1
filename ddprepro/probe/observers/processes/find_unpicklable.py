"""Searches the objects that multiprocessing would pickle, within limits, for those that the pickler refuses."""

from __future__ import annotations

import io
import sys
import time
from collections import deque
from types import CodeType, MethodType
from typing import Any, Iterator

from ...safe_introspection import attributes, is_instance, user_defined_methods

_ATOMIC_TYPES = {type(None), bool, int, float, complex, str, bytes, bytearray}
_MAX_OBJECTS = 200_000
_MAX_SECONDS = 10.0
_MAX_REFUSED = 200
_ITEMS_PER_TURN = 100
# The pickler calls these. An object whose class has one of the user's is never given to it a second time.
_STATE_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class ObjectNode:
    """An object in the search. `label` leads to it from its parent, as ".weight" or "[0]" does."""

    __slots__ = ("label", "parent", "problem", "value")

    def __init__(self, value: Any, label: str, parent: ObjectNode | None) -> None:
        self.value, self.label, self.parent, self.problem = value, label, parent, ""

    def ancestors(self) -> Iterator[ObjectNode]:
        """Yield the objects that hold this one, innermost first."""
        node = self.parent
        while node:
            yield node
            node = node.parent

    @property
    def path(self) -> str:
        return "".join(node.label for node in reversed([self, *self.ancestors()]))


def _direct_parts(value: Any) -> list[Any]:
    """Return the objects that the real pickler finds directly inside this one, or raise that pickler's error."""
    direct_parts: list[Any] = []

    class OneLevel(sys.modules["multiprocessing.reduction"].ForkingPickler):  # type: ignore[misc]
        def persistent_id(self, piece: Any) -> int | None:
            if piece is value or type(piece) in _ATOMIC_TYPES:
                return None
            direct_parts.append(piece)
            return 0

    OneLevel(io.BytesIO()).dump(value)
    return direct_parts


def _labelled_attributes(state: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if name in _MODULE_TABLES and is_instance(value, dict):
            yield from _labelled_attributes(value)
        else:
            yield f"[{name}]" if str(name).isdigit() else f".{name}", value


def _labelled_items(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a container's items through the built-in type's own methods, because a subclass's are the user's code."""
    if is_instance(value, dict):
        for key, item in dict.items(value):
            yield f"[{key!r}]" if type(key) in _ATOMIC_TYPES else "[...]", item
            yield " (a key)", key
    for container in (list, tuple, set, frozenset):
        if is_instance(value, container):
            for index, item in enumerate(container.__iter__(value)):
                yield f"[{index}]" if container in (list, tuple) else " (a member)", item


def _strings_in(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset, CodeType):
            yield from _strings_in(getattr(constant, "co_consts", constant))


def has_custom_state(value: Any) -> bool:
    """Return True if the user's code decides what is pickled of the object, so that the search can only guess it."""
    return bool(user_defined_methods(type(value), _STATE_METHODS))


def _pickling_runs_user_code(value: Any) -> bool:
    names = [*_STATE_METHODS, "__getattribute__"]
    if not hasattr(type(value), "__getstate__"):  # That is so before Python 3.11.
        names.append("__getattr__")
    if is_instance(value, (dict, list, tuple, set)):
        names += ["__iter__", "items"]
    return bool(user_defined_methods(type(value), names))


def _likely_state(value: Any) -> dict[str, Any]:
    """Return the attributes that `__getstate__` does not name in a string. It usually removes those that it names."""
    methods = user_defined_methods(type(value), _STATE_METHODS)
    named = set(_strings_in(method.__code__ for method in methods))
    return {name: item for name, item in attributes(value).items() if name not in named}


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is MethodType:
        yield ".__self__", value.__self__
        return
    yield from _labelled_items(value)
    if type(value) in (dict, list, tuple, set, frozenset):
        return
    is_tensor = "torch" in sys.modules and is_instance(value, sys.modules["torch"].Tensor)
    if is_tensor and not value.is_cuda and (value.is_leaf or not value.requires_grad):
        return  # The pickler would accept it, and would move it to shared memory.
    if _pickling_runs_user_code(value):
        yield "", type(value)
        yield from _labelled_attributes(_likely_state(value))
        return
    for piece in _direct_parts(value):
        for part in piece if type(piece) is tuple else [piece]:  # A tuple has arguments, or the values of slots.
            yield from _labelled_attributes(part) if type(part) is dict else [("", part)]


def find_unpicklable(roots: list[tuple[str, Any]]) -> tuple[list[ObjectNode], bool]:
    """Return the objects that the pickler refuses, and whether the search saw every object."""
    deadline = time.monotonic() + _MAX_SECONDS
    seen: dict[int, Any] = {}  # It keeps each object alive, so that no id is used twice.
    refused: list[ObjectNode] = []
    # Containers take turns, so that a huge one does not use up the budget before its neighbours are seen.
    queue: deque[tuple[ObjectNode | None, Iterator[tuple[str, Any]]]] = deque([(None, iter(roots))])
    while queue and len(seen) < _MAX_OBJECTS and len(refused) < _MAX_REFUSED and time.monotonic() < deadline:
        parent, children = queue.popleft()
        try:
            for _ in range(_ITEMS_PER_TURN):
                label, value = next(children)
                if type(value) not in _ATOMIC_TYPES and id(value) not in seen:
                    seen[id(value)] = value
                    queue.append((ObjectNode(value, label, parent), _children(value)))
            queue.append((parent, children))
        except StopIteration:
            pass
        except Exception as error:
            if parent:
                parent.problem = f"{type(error).__name__}: {error}"
                refused.append(parent)
    return refused, not queue
