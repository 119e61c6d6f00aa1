"""Checking the types of the arguments of `ddprepro.api`, before a function starts any work."""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from ddprepro.errors import UsageError, system_errors_as_usage_errors

P = ParamSpec("P")
T = TypeVar("T")


def _is_name(value: object) -> bool:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(text, str) and "\0" not in text


def _are_names(value: object) -> bool:
    return _is_name(value) or (isinstance(value, Iterable) and not isinstance(value, str) and all(map(_is_name, value)))


def _is_command(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and bool(value) and all(map(_is_name, value))


def _are_variables(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(text, str) and "\0" not in text for text in (*value, *value.values())
    )


def _is_listener(value: object) -> bool:
    from ddprepro.reproduce.listener import Listener

    return isinstance(value, Listener)


# For each annotation in api.py: the test of a value, and what the error says. The annotations stay strings, because
# resolving them would import every command.
_TYPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "Name": (_is_name, "must be a path"),
    "Names": (_are_names, "must be a string or a path, or a list of them"),
    "Sequence[Name]": (_is_command, "must be a list of words, such as ['python', 'train.py']"),
    "Mapping[str, str]": (_are_variables, "must be a mapping, and its names and values must be strings"),
    "str": (lambda value: isinstance(value, str), "must be a string"),
    "bool": (lambda value: isinstance(value, int), "must be True or False"),
    "int": (lambda value: isinstance(value, Integral) and not isinstance(value, bool), "must be a whole number"),
    "float": (lambda value: isinstance(value, Real) and not isinstance(value, bool), "must be a number"),
    "Callable[[str], None]": (callable, "must be a function"),
    "Listener": (_is_listener, "must be an instance of api.Listener"),
}


def checks_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Make the function raise UsageError for an argument of a wrong type, and for a path that cannot be used."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if value is None and annotation.endswith(" | None"):
                continue
            if isinstance(value, Iterator) and annotation.startswith("Names"):  # such as the result of Path.glob
                value = bound.arguments[name] = list(value)
            fits, requirement = _TYPES[
                "str" if annotation.startswith("Literal") else annotation.removesuffix(" | None")
            ]
            if not fits(value):
                if name == "env":  # its values may be secret
                    raise UsageError(f"{name} {requirement}")
                raise UsageError(f"{name} {requirement}, not {reprlib.repr(value)}")
        with system_errors_as_usage_errors():
            return function(*bound.args, **bound.kwargs)

    return checked
