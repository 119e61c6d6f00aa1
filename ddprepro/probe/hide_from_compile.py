"""Keeps the probe out of the way of torch.compile.

The compiler skips the probe's files, so a call to a callback is a graph break. With `fullgraph=True` a graph break is
an error. So the compiler may trace the few functions that torch calls directly, and these then call no callback.
"""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any, Callable, TypeVar

from .library_frames import PROBE_FOLDER

F = TypeVar("F", bound=Callable[..., Any])

# The compiler does not skip this file name, because it is not inside the probe's folder. warnings and logging skip
# a frame whose file name has the words in brackets, so their `stacklevel` still finds the real caller.
HIDDEN_FILE = f"{PROBE_FOLDER} (hidden, like importlib._bootstrap)"
_traceable_code: dict[CodeType, CodeType] = {}
_compiler_state: Any = None  # the compiler's thread-local variables, once it is imported
_skip_code: Callable[[CodeType], None] | None = None
may_be_tracing = False  # It is False until the job compiles something, which saves a call of `is_tracing` in each hook.


def traceable(function: F) -> F:
    """Let the compiler trace through the function when compiled code calls it, but never compile it on its own."""
    code = function.__code__
    if code not in _traceable_code:
        _traceable_code[code] = code.replace(co_filename=HIDDEN_FILE)
        if _skip_code:
            _skip_code(_traceable_code[code])
    function.__code__ = _traceable_code[code]
    return function


def _run_while_tracing(function: F) -> F:
    """Do what torch.compiler.assume_constant_result does, without importing torch."""
    vars(function)["_dynamo_marked_constant"] = True
    return traceable(function)


@_run_while_tracing
def is_tracing() -> bool:
    return _compiler_state is not None and _compiler_state.__dict__.get("current_tx") is not None


@_run_while_tracing
def is_tracing_full_graph() -> bool:
    if _compiler_state is None or (tracer := _compiler_state.__dict__.get("current_tx")) is None:
        return False
    tracer = getattr(getattr(tracer, "output", None), "current_tx", tracer)  # the innermost inlined function's
    return bool(getattr(tracer, "one_graph", False) or getattr(tracer, "error_on_graph_break", False))


class _Slots:
    """An object whose attributes compiled code assigns. The compiler repeats such an assignment after the graph."""


class _Trigger:
    """The value in a slot. When compiled code replaces it, it is freed and passes the new value to the callback."""

    def __init__(self, slot: str, callback: Callable[[Any], None]) -> None:
        self._slot, self._callback = slot, callback

    def __del__(self) -> None:
        if not sys.is_finalizing():
            value = getattr(_slots, self._slot)
            setattr(_slots, self._slot, _Trigger(self._slot, self._callback))
            self._callback(value)


_slots = _Slots()
_step_callback: Callable[[Any], None] | None = None


@_run_while_tracing
def _next_slot() -> str:
    """Return another slot for each optimizer step in the graph that is being traced."""
    tracer = vars(_compiler_state.current_tx)
    tracer["ddprepro_steps"] = tracer.get("ddprepro_steps", 0) + 1
    slot = f"step_{tracer['ddprepro_steps']}"
    if not hasattr(_slots, slot):
        setattr(_slots, slot, _Trigger(slot, sys.modules["torch._dynamo"].disable(_step_callback)))
    return slot


@_run_while_tracing
def _may_break_graph(optimizer_class: type) -> bool:
    """Return True for torch's own optimizers, which break the graph anyway. Any other step must stay compiled."""
    return optimizer_class.__module__.startswith("torch.") and not is_tracing_full_graph()


def step_hook(callback: Callable[[Any], None], is_after_step: bool) -> Callable[..., None]:
    """Return a global optimizer hook that calls `callback(optimizer)`.

    For a step inside a graph, the callback of a post hook runs after the graph, and that of a pre hook never runs.
    """
    global _step_callback

    def hook(optimizer: Any, *_: Any) -> None:
        if not (may_be_tracing and is_tracing()) or _may_break_graph(type(optimizer)):
            callback(optimizer)
        elif is_after_step:
            setattr(_slots, _next_slot(), optimizer)

    if is_after_step:
        _step_callback = callback
    return traceable(hook)


def expect_tracing(*_: Any, **__: Any) -> None:
    global may_be_tracing
    may_be_tracing = True


def connect(compiler_state: Any, skip_code: Callable[[CodeType], None]) -> None:
    """Start to use the compiler's thread-local state and its `skip_code`, once the job has imported the compiler."""
    global _compiler_state, _skip_code
    _compiler_state, _skip_code = compiler_state, skip_code
    for code in _traceable_code.values():
        skip_code(code)
