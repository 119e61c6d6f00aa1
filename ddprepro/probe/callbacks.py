"""Calls the observers' callbacks in a fixed order, and keeps their errors from reaching the job."""

from __future__ import annotations

import functools
import sys
from traceback import walk_tb
from types import ModuleType
from typing import Any, Callable, Generic, Iterable, TypeVar

from . import hide_from_modes
from .error_topics import Topic
from .event_log import report_probe_error
from .library_frames import PROBE_FOLDER

F = TypeVar("F", bound=Callable[..., None])
_observers: dict[str, tuple[int, Topic]] = {}  # the position and the topic of each observer, by its module's name
_without_tensors: set[Callable[..., None]] = set()


def install_observers(*observers: tuple[ModuleType, Topic]) -> None:
    """Register each module with its topic, and call its `install`. Callbacks always run in the order given here."""
    for module, topic in observers:
        _observers[module.__name__] = len(_observers), topic
    for module, _ in observers:
        if hasattr(module, "install"):
            module.install()


def module_of(callback: Callable[..., None]) -> str:
    return str(getattr(callback, "func", callback).__module__)  # a functools.partial keeps its function in `func`


def position_and_topic(module_name: str) -> tuple[int, Topic]:
    return _observers.get(module_name, (sys.maxsize, Topic.OTHER))


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Return True if one of the job's signal handlers raised the error.

    Python runs a handler in the middle of any code, the probe's included, and passes it the interrupted frame.
    """
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_back and not frame.f_code.co_filename.startswith(PROBE_FOLDER):
            for value in frame.f_locals.values():
                if any(argument is frame.f_back for argument in (value if type(value) is tuple else [value])):
                    return True
    return False


def report_error(callback: Callable[..., None], error: Exception) -> None:
    if is_from_a_signal_handler(error):
        raise error
    report_probe_error(position_and_topic(module_of(callback))[1], f"{type(error).__name__}: {error}")


def call_safely(callback: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Call the probe's code from the job's, with the job's dispatch modes turned off. An error is only reported."""
    try:
        with hide_from_modes.disabled():
            callback(*args, **kwargs)
    except Exception as error:
        report_error(callback, error)


def uses_no_tensor(callback: F) -> F:
    """Mark a callback that touches tensors only through `call_safely` or `notify_safely`, so it is faster to call."""
    _without_tensors.add(callback)
    return callback


class Callbacks(Generic[F]):
    """The callbacks for one event. A callback may add or remove callbacks, which takes effect at the next event."""

    def __init__(self) -> None:
        self.functions: tuple[F, ...] = ()
        self.for_job: tuple[Callable[..., None], ...] = ()  # the same, in a form that the job's code can call

    def _set(self, functions: Iterable[F]) -> None:
        self.functions = tuple(sorted(functions, key=lambda function: position_and_topic(module_of(function))))
        self.for_job = tuple(
            each if each in _without_tensors else functools.partial(call_safely, each) for each in self.functions
        )

    def add(self, callback: F | None) -> None:
        if callback and callback not in self.functions:
            self._set((*self.functions, callback))

    def remove(self, callback: F) -> None:
        self._set(function for function in self.functions if function != callback)

    def notify(self, *args: Any) -> None:
        """Call each callback. The job's modes must be off already, unless the callbacks use no tensor."""
        for callback in self.functions:
            try:
                callback(*args)
            except Exception as error:
                report_error(callback, error)

    def notify_safely(self, /, *args: Any, **kwargs: Any) -> None:
        """Call each callback from the job's code, as `call_safely` does."""
        for callback in self.for_job:
            try:
                callback(*args, **kwargs)
            except Exception as error:
                report_error(callback, error)
