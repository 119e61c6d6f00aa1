"""Watching modules and calls without importing or changing them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from traceback import walk_tb
from typing import Any, Callable, Iterable, Optional

from . import dispatch_modes
from .event_log import report_fault
from .topics import Topic
from .torch_compile import HIDDEN_FILE, is_tracing_full_graph, traceable

Observer = Optional[Callable[..., None]]
_watchers: dict[str, list[dict[str, Any]]] = {}


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Python runs a handler in the middle of any code, ours included, and gives it the frame that it interrupted."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_back and not frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
            for value in frame.f_locals.values():
                if any(argument is frame.f_back for argument in (value if type(value) is tuple else [value])):
                    return True
    return False


def _contain(observer: Callable[..., None], error: Exception) -> None:
    if is_from_a_signal_handler(error):
        raise error
    module = sys.modules[getattr(observer, "func", observer).__module__]
    report_fault(getattr(module, "TOPIC", Topic.OTHER), error)


def notify(observer: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    try:
        with dispatch_modes.disabled():
            observer(*args, **kwargs)
    except Exception as error:
        _contain(observer, error)


def notify_all(observers: Iterable[Callable[..., None]], *args: Any) -> None:
    for observer in observers:
        try:
            observer(*args)
        except Exception as error:
            _contain(observer, error)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _watchers:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            for observers in _watchers[name]:
                observe(spec.loader, "exec_module", **observers)
            _only_once(spec.loader, "exec_module", own=None)
        return spec


def around_import(name: str, **observers: Callable[..., None]) -> None:
    """Observes the running of a module's code, with the keywords of `observe`."""
    if not _watchers:
        sys.meta_path.insert(0, _Finder())
    _watchers.setdefault(name, []).append(observers)


def when_imported(name: str, hook: Callable[[Any], None]) -> None:
    around_import(name, after=lambda _, module: notify(hook, module))
    if name in sys.modules:
        notify(hook, sys.modules[name])


def observe(
    owner: Any,
    name: str,
    before: Observer = None,
    after: Observer = None,
    failed: Observer = None,
    unless: Callable[[], bool] = is_tracing_full_graph,
) -> None:
    """Call `before(*args)`, then `after(result, *args)` or `failed(error, *args)`, around each call of `owner.name`."""
    setattr(owner, name, _wrap(getattr(owner, name), before, after, failed, unless))


def stop_observing(owner: Any, name: str) -> None:
    """Unless something else has wrapped it since."""
    observed = getattr(owner, name)
    if getattr(getattr(observed, "__code__", None), "co_filename", None) == HIDDEN_FILE:
        setattr(owner, name, observed.__wrapped__)


def observe_once(instance: Any, name: str, failed: Observer, after: Observer = None) -> None:
    """Leaves nothing among the instance's attributes, which the program may copy or pickle, once the call has begun."""
    _only_once(instance, name, vars(instance).get(name), failed, after)


def _only_once(instance: Any, name: str, own: Any, failed: Observer = None, after: Observer = None) -> None:
    def restore(*_: Any, **__: Any) -> None:
        delattr(instance, name)
        if own:
            setattr(instance, name, own)

    observe(instance, name, before=restore, after=after, failed=failed)


def _wrap(
    original: Any, before: Observer, after: Observer, failed: Observer, unless: Callable[[], bool]
) -> Callable[..., Any]:
    def observed(*args: Any, **kwargs: Any) -> Any:
        if unless():
            return original(*args, **kwargs)
        if before:
            try:  # as in `notify`, since a quick step feels each call
                with dispatch_modes.disabled():
                    before(*args, **kwargs)
            except Exception as error:
                _contain(before, error)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if failed:
                notify(failed, error, *args, **kwargs)
            if error.__traceback__:  # keeps this frame out of the user's traceback
                error.__traceback__ = error.__traceback__.tb_next
            raise
        if after:
            try:
                with dispatch_modes.disabled():
                    after(result, *args, **kwargs)
            except Exception as error:
                _contain(after, error)
        return result

    functools.update_wrapper(traceable(observed), original)
    # Unlike inspect.signature, getfullargspec does not follow __wrapped__.
    if not hasattr(original, "__wrapped__"):
        with contextlib.suppress(TypeError, ValueError):  # a native function may have no signature
            vars(observed)["__signature__"] = inspect.signature(original)
    return observed
