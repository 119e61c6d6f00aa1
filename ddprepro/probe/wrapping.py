"""Wraps a function, or the import of a module, so that callbacks see its calls and the caller sees no change."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, Callable, Optional

from . import hide_from_compile
from .callbacks import Callbacks, call_safely, report_error
from .hide_from_compile import is_tracing_full_graph, traceable

Callback = Optional[Callable[..., None]]
_import_callbacks: dict[str, list[tuple[Callback, Callback, Callback]]] = {}  # by the module's name


class CallCallbacks:
    """The callbacks around a call: `before(*args)`, and then `after(result, *args)` or `failed(error, *args)`."""

    def __init__(self, before: Callback = None, after: Callback = None, failed: Callback = None) -> None:
        self.before: Callbacks[Callable[..., None]] = Callbacks()
        self.after: Callbacks[Callable[..., None]] = Callbacks()
        self.failed: Callbacks[Callable[..., None]] = Callbacks()
        self.add(before, after, failed)

    def add(self, before: Callback = None, after: Callback = None, failed: Callback = None) -> None:
        self.before.add(before)
        self.after.add(after)
        self.failed.add(failed)


def wrap(original: Any, callbacks: CallCallbacks, skip_if: Callable[[], bool] = is_tracing_full_graph) -> Any:
    """Return a function that calls `original` between the callbacks.

    While torch.compile traces the function, `skip_if()` decides whether the callbacks are left out.
    """
    before, after, failed = callbacks.before, callbacks.after, callbacks.failed

    def observed(*args: Any, **kwargs: Any) -> Any:
        if hide_from_compile.may_be_tracing and skip_if():
            return original(*args, **kwargs)
        for callback in before.for_job:  # The loops are written out, because a call costs time in every step.
            try:
                callback(*args, **kwargs)
            except Exception as error:
                report_error(callback, error)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            failed.notify_safely(error, *args, **kwargs)
            if error.__traceback__:  # This keeps the wrapper out of the user's traceback.
                error.__traceback__ = error.__traceback__.tb_next
            raise
        for callback in after.for_job:
            try:
                callback(result, *args, **kwargs)
            except Exception as error:
                report_error(callback, error)
        return result

    functools.update_wrapper(traceable(observed), original)
    # Unlike inspect.signature, getfullargspec does not follow __wrapped__.
    if not hasattr(original, "__wrapped__"):
        with contextlib.suppress(TypeError, ValueError):  # A native function may have no signature.
            vars(observed)["__signature__"] = inspect.signature(original)
    return observed


def observe_next_call(instance: Any, name: str, callbacks: CallCallbacks) -> None:
    """Observe one call of an instance's method.

    The wrapper is removed as that call begins, because the job may copy or pickle the instance's attributes.
    """
    previous = vars(instance).get(name)

    def restore(*_: Any, **__: Any) -> None:
        delattr(instance, name)
        if previous:
            setattr(instance, name, previous)

    callbacks.before.add(restore)
    setattr(instance, name, wrap(getattr(instance, name), callbacks))


class _ImportFinder:
    """An entry of `sys.meta_path` that lets the other finders find a module, and then observes its loader."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _import_callbacks:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            callbacks = CallCallbacks()
            for before, after, failed in _import_callbacks[name]:
                callbacks.add(before, after, failed)
            observe_next_call(spec.loader, "exec_module", callbacks)
        return spec


def around_import(name: str, before: Callback = None, after: Callback = None, failed: Callback = None) -> None:
    """Observe the execution of a module's code, if the job ever imports the module."""
    if not _import_callbacks:
        sys.meta_path.insert(0, _ImportFinder())
    _import_callbacks.setdefault(name, []).append((before, after, failed))


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` after the job has imported the module, or now if it already has."""
    around_import(name, after=lambda _, module: call_safely(callback, module))
    if name in sys.modules:
        call_safely(callback, sys.modules[name])
