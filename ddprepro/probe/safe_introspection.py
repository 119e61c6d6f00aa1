"""Reads the job's objects without running any of the user's code.

`isinstance`, `getattr` and `Module.parameters` can all run it, through a property, `__getattr__` or an override.
"""

from __future__ import annotations

import contextlib
import numbers
import os
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Callable, Iterable, Iterator

from .library_frames import is_library_file

# Like `id`, this is unique among live objects. It is for code that runs in every step: `id` calls the audit hook.
identity: Callable[[Any], int] = object.__hash__


def is_instance(value: Any, classes: Any) -> bool:
    """Do what `isinstance` does, without reading a `__class__` property."""
    return issubclass(type(value), classes)


def attributes(owner: Any) -> dict[str, Any]:
    """Return the instance's `__dict__`, or an empty dictionary."""
    for base in type(owner).__mro__:
        descriptor = base.__dict__.get("__dict__")
        if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            values = descriptor.__get__(owner)  # type: ignore[union-attr]
            return values if type(values) is dict else {}
    return {}


def attribute(owner: Any, name: str, default: Any = None) -> Any:
    """Return an attribute of the instance or its class, or the default if the user's code would have to compute it."""
    values = attributes(owner)
    if name in values:
        return values[name]
    value = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), default)
    getter = value.fget if type(value) is property else None
    is_library_property = type(getter) is FunctionType and is_library_file(getter.__code__.co_filename)
    if is_library_property or type(value) is MemberDescriptorType:  # The second is a slot.
        with contextlib.suppress(AttributeError):
            return value.__get__(owner)
    return default if hasattr(type(value), "__get__") else value


def param_groups(optimizer: Any) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = attribute(optimizer, "param_groups", [])
    return groups


def optimizer_parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in param_groups(optimizer) for parameter in group["params"]]


def function_name(value: Any) -> str:
    """Return "module.name" for a plain function, and an empty string for anything else."""
    return f"{value.__module__}.{value.__name__}" if type(value) is FunctionType else ""


def user_defined_methods(owner_class: type, names: Iterable[str]) -> list[FunctionType]:
    methods = (getattr(owner_class, name, None) for name in names)
    return [m for m in methods if type(m) is FunctionType and not is_library_file(m.__code__.co_filename)]


def _members(module: Any, prefix: str, table: str) -> list[tuple[str, Any]]:
    """Return the full names and the values in a module's `_modules`, `_parameters` or `_buffers`."""
    values = attributes(module)
    if "_actual_script_module" in values:  # It is a traced module.
        values = attributes(values["_actual_script_module"])
    members = values.get(table, {}).items()
    return [(f"{prefix}.{name}" if prefix else name, value) for name, value in members if value is not None]


def named_modules(root: Any, prefix: str = "", visited: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield what `Module.named_modules` does. `visited` has the ids of the modules to leave out, and is added to."""
    visited = set() if visited is None else visited
    if id(root) not in visited:
        visited.add(id(root))
        yield prefix, root
        for name, child in _members(root, prefix, "_modules"):
            yield from named_modules(child, name, visited)


def direct_buffers(module: Any, prefix: str) -> list[tuple[str, Any]]:
    return _members(module, prefix, "_buffers")


def named_parameters(root: Any) -> dict[str, Any]:
    by_id: dict[int, tuple[str, Any]] = {}
    for prefix, module in named_modules(root):
        for name, parameter in _members(module, prefix, "_parameters"):
            by_id.setdefault(id(parameter), (name, parameter))
    return dict(by_id.values())


def wrapped_module(ddp: Any) -> Any:
    return attributes(ddp)["_modules"]["module"]


def is_integer(value: Any) -> bool:
    """Return True for a Python or NumPy integer, and False for a class of the user's that acts as one."""
    return type(value) is int or (type(value).__module__ == "numpy" and is_instance(value, numbers.Integral))


def path_text(value: Any) -> str | None:
    """Return the text of a string or a pathlib path. Any other path-like object could run the user's code."""
    if is_instance(value, str):
        return str.__str__(value)
    is_pathlib_path = type(value).__module__.partition(".")[0] == "pathlib" and is_instance(value, os.PathLike)
    return os.fspath(value) if is_pathlib_path else None
