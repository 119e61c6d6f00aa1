"""Where a collective is called from. Each place is described once, and is then known by its number."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
from types import CodeType, FrameType
from typing import Callable, NamedTuple

from ... import ddp_registry, stack_frames
from ...library_frames import WRAPPERS_CALLS, enclosing_torch_call, is_library_file
from ...protocol import CallSite
from .. import step_counters

_MAX_SITES = 1000
_MAX_FRAMES = 8
_LOOP = re.compile(r"\bfor \(?(\w+)[\w, ()]* in (.*)")
_LINES_UP_TO_A_LOOP = 12


class _Key(NamedTuple):
    """The variable of a loop around a call. If it is a string, it may be all that tells two calls apart."""

    depth: int  # of its frame, from the call's
    name: str
    selects: bool  # the loop looks a value up by it


class Site(NamedTuple):
    number: int
    key: _Key | None
    codes: list[CodeType]  # kept alive, since their ids are the site's name
    via: str = ""


def _loop_variable(frame: FrameType, depth: int) -> _Key | None:
    body, indent = "", sys.maxsize
    for number in range(frame.f_lineno, max(0, frame.f_lineno - _LINES_UP_TO_A_LOOP), -1):
        line = linecache.getline(frame.f_code.co_filename, number)
        body = line + body
        if line.strip() and len(line) - len(line.lstrip()) < indent:
            indent, loop = len(line) - len(line.lstrip()), _LOOP.search(line)
            if loop:
                return _Key(depth, loop[1], f"[{loop[1]}]" in body or ".items()" in loop[2])
            if line.lstrip().startswith("def "):
                break
    return None


def _string_in(frame: FrameType, name: str) -> str:
    value = stack_frames.variables_of(frame).get(name)
    return value if type(value) is str else ""


def _find_key(stack: list[FrameType]) -> _Key | None:
    own = [(depth, frame) for depth, frame in enumerate(stack) if not is_library_file(frame.f_code.co_filename)]
    for depth, frame in own[:3]:
        key = _loop_variable(frame, depth)
        if key:
            return key if _string_in(frame, key.name) else None
    return None


class Sites:
    def __init__(self, write: Callable[[CallSite], None]) -> None:
        self._write = write
        self._known: dict[tuple[int, ...], Site] = {}

    def look_up(self, innermost: FrameType | None) -> tuple[Site, str, bool]:
        """The site, whose number is 0 if there are too many; and its key, with whether that selects a value."""
        name: list[int] = []
        frame = innermost
        while frame:
            name.append(id(frame.f_code) << 24 | frame.f_lasti)
            frame = frame.f_back
        known = self._known.get(tuple(name)) or self._learn(tuple(name), list(stack_frames.enclosing(innermost)))
        if not known.key:
            return known, "", False
        frame = list(stack_frames.enclosing(innermost))[known.key.depth]
        return known, _string_in(frame, known.key.name), known.key.selects

    def _learn(self, name: tuple[int, ...], stack: list[FrameType]) -> Site:
        if len(self._known) >= _MAX_SITES:
            return Site(0, None, [])
        positions = stack_frames.own_positions([(frame.f_code, frame.f_lineno) for frame in reversed(stack)])
        via = enclosing_torch_call([(frame.f_code.co_filename, frame.f_code.co_name) for frame in reversed(stack)])
        if stack and stack[0] is step_counters.now.backward_caller:
            via = "backward"
        key = None
        if via not in WRAPPERS_CALLS:
            with contextlib.suppress(TypeError):  # a frame may have no line
                key = _find_key(stack)
        known = self._known[name] = Site(len(self._known) + 1, key, [frame.f_code for frame in stack], via)
        evaluating = ddp_registry.is_any_evaluating()
        self._write(CallSite(known.number, stack_frames.describe(positions[-_MAX_FRAMES:]), via, evaluating))
        return known
