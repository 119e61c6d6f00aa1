"""Finds the dict whose values a collective carries, from the source lines before the call, and reads its keys."""

from __future__ import annotations

import linecache
import re
import sys
from types import FrameType
from typing import Any, Iterator, NamedTuple

from ... import stack_frames
from ...library_frames import is_torch_or_python_file
from ...safe_introspection import attributes, is_instance

_MAX_LINES = 16
_MAX_FRAMES = 24
_MAX_FRAMES_WITHOUT_LOOP = 2  # The tensor is built in the function that calls the collective, or in its caller.
_MAX_KEYS = 512
_NAME = r"([A-Za-z_]\w*(?:\.(?!(?:items|keys|values)\()\w+)*)"
_LOOP = re.compile(rf"\bfor [\w, ()]+ in (?:\w+\()*{_NAME}?")
_ITERATED = re.compile(rf"(?:\b(?:in|sorted|list|tuple)[ (]+){_NAME}(?![\w(\[])|{_NAME}\.(?:items|keys|values)\(")


class DictVariable(NamedTuple):
    """A variable, or an attribute of one, that holds a dict."""

    frame_depth: int  # counted from the collective's frame
    name: str  # such as "self.meters"
    is_looped: bool  # The collective is inside a loop over the dict.


def keys_of(variables: dict[str, Any], name: str) -> tuple[Any, ...] | None:
    """Return the keys of the dict with this dotted name, or None if it is not a small dict of strings or integers."""
    first, *rest = name.split(".")
    value: Any = variables.get(first)
    for part in rest:
        value = attributes(value).get(part)
    if not is_instance(value, dict) or dict.__len__(value) > _MAX_KEYS:
        return None
    keys = tuple(dict.keys(value))
    return keys if {str, int}.issuperset(map(type, keys)) else None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _statement(file: str, first: int) -> str:
    """Return a line together with those that continue it, such as the rest of a comprehension."""
    text = linecache.getline(file, first)
    for number in range(first + 1, first + _MAX_LINES):
        line = linecache.getline(file, number).partition("#")[0].strip()
        is_open = sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))
        if not (is_open or (line.startswith("for ") and not line.endswith(":"))):
            break
        text += f" {line}"
    return text


def _lines_up_to_call(frame: FrameType) -> Iterator[tuple[str, bool]]:
    """Yield the call, and then the earlier lines of its function. Each comes with True if it encloses the call."""
    file, last, indent = frame.f_code.co_filename, frame.f_lineno or 0, sys.maxsize
    for number in range(last, max(frame.f_code.co_firstlineno - 1, last - _MAX_LINES), -1):
        line = linecache.getline(file, number).partition("#")[0]
        if line.strip():
            yield _statement(file, number) if number == last else line, _indent(line) < indent
            indent = min(indent, _indent(line))


def _has_keys(frame: FrameType, name: str | None) -> bool:
    return name is not None and keys_of(stack_frames.local_variables(frame), name) is not None


def find_dict(stack: list[FrameType]) -> DictVariable | None:
    """Return the dict that the innermost loop around a collective is over, or one that was iterated just before it.

    The second may be unrelated to the collective. The rules accept it only if its length explains the tensor's size.
    """
    depths = [depth for depth, frame in enumerate(stack) if not is_torch_or_python_file(frame.f_code.co_filename)]
    for index, depth in enumerate(depths[:_MAX_FRAMES]):
        frame = stack[depth]
        lines = list(_lines_up_to_call(frame))
        loop = next(filter(None, (_LOOP.search(line) for line, encloses in lines if encloses)), None)
        if loop and _has_keys(frame, loop[1]):
            return DictVariable(depth, loop[1], True)
        if index < _MAX_FRAMES_WITHOUT_LOOP:
            for match in (match for line, _ in lines for match in _ITERATED.finditer(line)):
                if _has_keys(frame, match[1] or match[2]):
                    return DictVariable(depth, match[1] or match[2], False)
        if loop and not frame.f_code.co_name.endswith("comp>"):  # A comprehension's dict is in the frame around it.
            break
    return None
