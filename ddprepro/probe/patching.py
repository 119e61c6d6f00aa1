"""The two kinds of row in the patch table, which find their targets, wrap them, and report a missing target."""

from __future__ import annotations

import builtins
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Callable

from .callbacks import module_of, position_and_topic
from .event_log import report_probe_error
from .hide_from_compile import HIDDEN_FILE, is_tracing_full_graph
from .wrapping import Callback, CallCallbacks, when_imported, wrap


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_torch_at_least(version: str) -> bool:
    return _release(sys.modules["torch"].__version__) >= _release(version)


def _matching_names(owner: Any, pattern: str) -> list[str]:
    members = getattr(owner, "__dict__", {})
    if pattern.isidentifier():  # As in Python itself, a module's globals fall back to the built-ins.
        return [pattern] if pattern in members or (owner and hasattr(builtins, pattern)) else []
    return [name for name, member in members.items() if re.fullmatch(pattern, name) and callable(member)]


def _has_source_file(module: str) -> bool:
    """Return True if the installed torch has this Python module. Unlike importlib's find_spec, this imports nothing."""
    path = os.path.join(sys.modules["torch"].__path__[0], *module.split(".")[1:])
    return os.path.isfile(f"{path}/__init__.py") or os.path.isfile(f"{path}.py")  # torch/_C has only type stubs.


@dataclass
class Symbol:
    """A name in torch or in another library that the probe depends on.

    Args:
        module: the module that defines the name.
        name: "function" or "Class.method". Either part may be a regular expression, which can match several names.
        since: the first release of torch that has the name. It is empty if every release from 1.6 has it.
        fallback: the symbol to use on a torch that is not newer than `since`, if this one is not found.
        package: once this package is imported, a module of torch must exist. That is how a moved one is noticed.
        is_required: returns False where the name may rightly be absent, as in a build without CUDA.
    """

    module: str
    name: str
    since: str = ""
    fallback: Symbol | None = None
    package: str = "torch"
    is_required: Callable[[], bool] = lambda: True
    _observers: set[str] = field(default_factory=set)  # the modules of the probe that depend on it
    _imported: set[str] = field(default_factory=set)

    def find(self) -> list[tuple[Any, str]]:
        """Return the owner and the attribute name of each match. The list is empty until the module is imported."""
        module = sys.modules.get(self.module)
        class_pattern, _, pattern = self.name.rpartition(".")
        owners = {module}
        if class_pattern:
            owners = {getattr(module, name) for name in _matching_names(module, class_pattern)}
        matches = [(owner, name) for owner in owners for name in _matching_names(owner, pattern)]
        if not matches and self.fallback and _release(sys.modules["torch"].__version__) <= _release(self.since):
            return self.fallback.find()
        return matches

    def get(self) -> Any:
        """Return the object that has this name, or None."""
        return next((getattr(owner, name) for owner, name in self.find()), None)

    def is_expected(self) -> bool:
        """Return True if the installed version should have this symbol or its fallback."""
        since = (self.fallback or self).since
        return (not since or is_torch_at_least(since)) and self.is_required()

    def require(self, observer: str) -> None:
        """Note that a module of the probe depends on this symbol. If it is missing, that module's checks cannot run."""
        is_first = not self._observers
        self._observers.add(observer)
        if is_first:
            package = self.package if self.module.startswith("torch.") else self.module
            for module in {self.module, (self.fallback or self).module, package}:
                when_imported(module, self._on_import)

    def _on_import(self, module: Any) -> None:
        self._imported.add(module.__name__)
        pending = {self.module, (self.fallback or self).module} - self._imported
        if self.find() or any(map(_has_source_file, pending)) or not self.is_expected():
            return
        library = self.module.partition(".")[0]
        version = getattr(sys.modules[library], "__version__", "here")
        for observer in self._observers:
            message = f"{library} {version} has no {self.module}.{self.name}"
            report_probe_error(position_and_topic(observer)[1], message)


@dataclass
class Patch(Symbol):
    """A function that the probe wraps. It is wrapped once, however many observers it has, and only if it has any.

    `skip_if` is passed to `wrap`. The other arguments are those of `Symbol`.
    """

    skip_if: Callable[[], bool] = is_tracing_full_graph
    wrapped: set[tuple[Any, str]] = field(default_factory=set)
    _callbacks: CallCallbacks | None = None

    def observe(self, before: Callback = None, after: Callback = None, failed: Callback = None) -> None:
        """Call `before(*args)`, and then `after(result, *args)` or `failed(error, *args)`, around each call."""
        self._callbacks = self._callbacks or CallCallbacks()
        self._callbacks.add(before, after, failed)
        for callback in filter(None, (before, after, failed)):
            self.require(module_of(callback))
        if self._imported:
            self._wrap_targets()

    def unwrap(self) -> None:
        """Put the original function back, unless other code has wrapped it since."""
        for owner, name in self.wrapped:
            function = getattr(owner, name)
            if getattr(getattr(function, "__code__", None), "co_filename", None) == HIDDEN_FILE:
                setattr(owner, name, function.__wrapped__)

    def _on_import(self, module: Any) -> None:
        super()._on_import(module)
        self._wrap_targets()

    def _wrap_targets(self) -> None:
        for owner, name in self.find():
            if self._callbacks and (owner, name) not in self.wrapped:
                self.wrapped.add((owner, name))
                wrapper = wrap(getattr(owner, name, None) or getattr(builtins, name), self._callbacks, self.skip_if)
                is_static = isinstance(vars(owner).get(name), staticmethod)
                setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
