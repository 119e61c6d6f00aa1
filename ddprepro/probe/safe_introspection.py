"""Reading the program's objects without running any of its code.

`isinstance`, `getattr` and `Module.parameters` all can: through a property, `__getattr__`, `__hash__` or an override.
"""

from __future__ import annotations

import contextlib
import numbers
import os
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Iterable, Iterator

from .library_frames import is_library_file


def is_a(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def attributes(owner: Any) -> dict[str, Any]:
    """Return the instance's `__dict__`, or an empty one."""
    for kind in type(owner).__mro__:
        descriptor = kind.__dict__.get("__dict__")
        if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            found = descriptor.__get__(owner)  # type: ignore[union-attr]
            return found if type(found) is dict else {}
    return {}


def attribute(owner: Any, name: str, default: Any = None) -> Any:
    """Return a value of the instance or its class. One that the user's code would have to compute gives the default."""
    own = attributes(owner)
    if name in own:
        return own[name]
    value = next((vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)), default)
    getter = value.fget if type(value) is property else None
    is_library_property = type(getter) is FunctionType and is_library_file(getter.__code__.co_filename)
    if is_library_property or type(value) is MemberDescriptorType:  # the second is a slot
        with contextlib.suppress(AttributeError):
            return value.__get__(owner)
    return default if hasattr(type(value), "__get__") else value


def param_groups(optimizer: Any) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = attribute(optimizer, "param_groups", [])
    return groups


def users_methods(kind: type, names: Iterable[str]) -> list[FunctionType]:
    """Return those of the class's methods with these names that the user's own code defines."""
    found = (getattr(kind, name, None) for name in names)
    return [one for one in found if type(one) is FunctionType and not is_library_file(one.__code__.co_filename)]


def _table(module: Any, name: str) -> Iterable[tuple[str, Any]]:
    own = attributes(module)
    own = attributes(own["_actual_script_module"]) if "_actual_script_module" in own else own  # of a traced module
    return [(key, value) for key, value in own.get(name, {}).items() if value is not None]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def named_modules(root: Any, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield what `Module.named_modules` does. `seen` has the ids of the modules to leave out, and is added to."""
    seen = set() if seen is None else seen
    if id(root) not in seen:
        seen.add(id(root))
        yield prefix, root
        for name, child in _table(root, "_modules"):
            yield from named_modules(child, _joined(prefix, name), seen)


def own_buffers(module: Any, prefix: str) -> list[tuple[str, Any]]:
    return [(_joined(prefix, name), buffer) for name, buffer in _table(module, "_buffers")]


def named_parameters(root: Any) -> dict[str, Any]:
    found: dict[int, tuple[str, Any]] = {}
    for prefix, module in named_modules(root):
        for name, parameter in _table(module, "_parameters"):
            found.setdefault(id(parameter), (_joined(prefix, name), parameter))
    return dict(found.values())


def wrapped_module(ddp: Any) -> Any:
    return attributes(ddp)["_modules"]["module"]


def is_integer(value: Any) -> bool:
    """Return True for an integer of Python's or of numpy's, and not for a class of the user's that acts as one."""
    return type(value) is int or (type(value).__module__ == "numpy" and is_a(value, numbers.Integral))


def path_text(value: Any) -> str | None:
    """Return the text of a string or of a pathlib path. Any other path-like object would have to be asked."""
    if is_a(value, str):
        return str.__str__(value)
    return (
        os.fspath(value) if type(value).__module__.partition(".")[0] == "pathlib" and is_a(value, os.PathLike) else None
    )
