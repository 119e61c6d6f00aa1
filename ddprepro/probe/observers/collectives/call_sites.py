"""Identifies the stack from which a collective is called. Each stack is logged once, and then known by a number."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple

from ... import ddp_registry, stack_frames
from ...library_frames import DDP_AND_FSDP_CALLS, enclosing_torch_call, is_library_file, is_torch_or_python_file
from ...protocol import CallSite, KeySet
from ...safe_introspection import identity
from .. import step_counters
from .dict_keys import DictVariable, find_dict, keys_of

_MAX_SITES = 1000
_MAX_KEY_SETS = 256
_MAX_KEY_LENGTH = 80
_MAX_FRAMES = 8
_MAX_LIBRARY_CALLS = 24
_FOR_LOOP = re.compile(r"\bfor \(?(\w+)[\w, ()]* in (.*)")
_MAX_LINES_UP_TO_LOOP = 12


class _LoopVariable(NamedTuple):
    """The variable of a loop around a collective. If it is a string, it may be all that tells two collectives apart."""

    frame_depth: int  # counted from the collective's frame
    name: str
    is_lookup_key: bool  # The loop uses it to look up a value.


class KnownSite(NamedTuple):
    """A call site that has been logged. Its number is 0 if there were too many."""

    number: int
    loop_variable: _LoopVariable | None
    codes: list[CodeType]  # They are kept alive, because their ids identify the site.
    torch_call: str = ""
    dict_variable: DictVariable | None = None


def _variables_at(frame: Any, depth: int) -> dict[str, Any]:
    for _ in range(depth):
        frame = frame.f_back
    return stack_frames.local_variables(frame)


def _loop_variable_in(frame: FrameType, depth: int) -> _LoopVariable | None:
    body, indent = "", sys.maxsize
    for number in range(frame.f_lineno, max(0, frame.f_lineno - _MAX_LINES_UP_TO_LOOP), -1):
        line = linecache.getline(frame.f_code.co_filename, number)
        body = line + body
        if line.strip() and len(line) - len(line.lstrip()) < indent:
            indent = len(line) - len(line.lstrip())
            if loop := _FOR_LOOP.search(line):
                return _LoopVariable(depth, loop[1], f"[{loop[1]}]" in body or ".items()" in loop[2])
            if line.lstrip().startswith("def "):
                break
    return None


def _string_variable(variables: dict[str, Any], name: str) -> str:
    value = variables.get(name)
    return value if type(value) is str else ""


def _find_string_loop_variable(stack: list[FrameType]) -> _LoopVariable | None:
    depths = [depth for depth, frame in enumerate(stack) if not is_library_file(frame.f_code.co_filename)]
    for depth in depths[:3]:
        if variable := _loop_variable_in(stack[depth], depth):
            return variable if _string_variable(_variables_at(stack[0], depth), variable.name) else None
    return None


def _library_calls(stack: list[FrameType]) -> list[str]:
    """Return the functions of other libraries between the user's code and torch, outermost first.

    Under a trainer such as Hugging Face's, many different collectives come from one line of the user's code.
    """
    codes = takewhile(lambda code: is_library_file(code.co_filename), (frame.f_code for frame in stack))
    return [code.co_name for code in codes if not is_torch_or_python_file(code.co_filename)][::-1][:_MAX_LIBRARY_CALLS]


class CallSiteTable:
    """The call sites that a rank has used. `log` is called once for each new site, and each new set of keys."""

    def __init__(self, log: Callable[[CallSite | KeySet], None]) -> None:
        self._log = log
        self._sites: dict[tuple[int, ...], KnownSite] = {}
        self._key_sets: dict[tuple[DictVariable, tuple[Any, ...]], int] = {}

    def look_up(self, innermost: FrameType | None) -> tuple[KnownSite, str, int]:
        """Return the site, the current value of its loop variable, and the number of its dict's KeySet or else 0."""
        key: list[int] = []
        frame = innermost
        while frame:
            key.append(identity(frame.f_code) << 24 | frame.f_lasti)
            frame = frame.f_back
        site = self._sites.get(tuple(key)) or self._add(tuple(key), list(stack_frames.walk_stack(innermost)))
        loop, dict_variable = site.loop_variable, site.dict_variable
        variables = _variables_at(innermost, loop.frame_depth) if loop else {}
        loop_key = _string_variable(variables, loop.name) if loop else ""
        if not dict_variable:
            return site, loop_key, 0
        if not (loop and loop.frame_depth == dict_variable.frame_depth):
            variables = _variables_at(innermost, dict_variable.frame_depth)
        return site, loop_key, self._key_set_number(dict_variable, keys_of(variables, dict_variable.name))

    def _key_set_number(self, variable: DictVariable, keys: tuple[Any, ...] | None) -> int:
        if keys is None:
            return 0
        number = self._key_sets.get((variable, keys), 0)
        if not number and len(self._key_sets) < _MAX_KEY_SETS:
            number = self._key_sets[variable, keys] = len(self._key_sets) + 1
            texts = sorted(repr(key)[:_MAX_KEY_LENGTH] for key in keys)
            self._log(KeySet(number, variable.name, variable.is_looped, texts))
        return number

    def _add(self, key: tuple[int, ...], stack: list[FrameType]) -> KnownSite:
        if len(self._sites) >= _MAX_SITES:
            return KnownSite(0, None, [])
        positions = stack_frames.user_positions([(frame.f_code, frame.f_lineno) for frame in reversed(stack)])
        call = enclosing_torch_call([(frame.f_code.co_filename, frame.f_code.co_name) for frame in reversed(stack)])
        if stack and stack[0] is step_counters.state.backward_caller:
            call = "backward"
        variable = dict_variable = None
        if call not in DDP_AND_FSDP_CALLS:
            with contextlib.suppress(TypeError):  # A frame may have no line number.
                variable = _find_string_loop_variable(stack)
            dict_variable = find_dict(stack)
        codes = [frame.f_code for frame in stack]
        site = self._sites[key] = KnownSite(len(self._sites) + 1, variable, codes, call, dict_variable)
        frames = stack_frames.to_frames(positions[-_MAX_FRAMES:])
        self._log(CallSite(site.number, frames, call, ddp_registry.is_any_in_eval_mode(), _library_calls(stack)))
        return site
