"""Records each process's uncaught exception and exit status, wherever they end up."""

from __future__ import annotations

import os
import sys
import weakref
from traceback import walk_tb
from types import FunctionType
from typing import Any, Callable

from . import safe_introspection, stack_frames
from .event_log import emit, emit_routine, introduce
from .patching import is_from_a_signal_handler, notify, notify_all, observe, observe_once, when_imported
from .protocol import CHECK_VARIABLE, ChildExited, ChildLaunched, ChildStarted, ProbeError, UncaughtException
from .topics import Topic

TOPIC = Topic.EXCEPTIONS
_MAX_CHARACTERS = 8000
_PROBE_FILES = os.path.dirname(os.path.abspath(__file__)) + os.sep
_reaped: weakref.WeakSet[Any] = weakref.WeakSet()
exception_observers: list[Callable[[BaseException], None]] = []
loader_worker_observers: list[Callable[[Any], None]] = []
worker_end_observers: list[Callable[[], None]] = []
open_observers: list[Callable[[Any, int], None]] = []  # given the path and the flags


def _is_from_the_probe(error: BaseException, message: str) -> bool:
    """Return True if the probe's own code raised the error, or if torch.compile could not trace that code."""
    if isinstance(error, (KeyboardInterrupt, RecursionError, MemoryError)) or is_from_a_signal_handler(error):
        return False  # these are raised in whatever code is running
    if type(error).__module__.startswith("torch._dynamo"):
        return _PROBE_FILES in message
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    return bool(files) and files[-1].startswith(_PROBE_FILES)


def record_exception(error: BaseException, in_thread: bool = False) -> None:
    try:
        message = str(error)
    except Exception:
        message = "<its __str__ failed>"
    if os.environ.get(CHECK_VARIABLE) and _is_from_the_probe(error, message):
        emit(ProbeError(TOPIC, f"{type(error).__name__}: {message}"[:500], is_fatal=True))
        return
    if len(message) > _MAX_CHARACTERS:
        message = message[: _MAX_CHARACTERS // 2] + "\n...\n" + message[-_MAX_CHARACTERS // 2 :]
    emit(UncaughtException(type(error).__name__, message, stack_frames.of_traceback(error.__traceback__), in_thread))
    notify_all(exception_observers, error)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # Unlike sys.excepthook, an audit hook cannot be replaced by the script or by a library.
    if event == "sys.excepthook":
        notify(record_exception, args[2].with_traceback(args[3]))
    elif event == "open":
        notify_all(open_observers, args[0], args[2])


def _child_failed(error: BaseException) -> None:
    if not isinstance(error, SystemExit):
        record_exception(error)
    elif error.__context__ and stack_frames.of_traceback(error.__traceback__)[-1].function == "_wrap":
        # mp.spawn's wrapper catches a rank's exception, and exits from inside the handler.
        record_exception(error.__context__)


def _worker_ended(*_: Any) -> None:
    notify_all(worker_end_observers)


def _child_started(process: Any, *_: Any, **__: Any) -> None:
    target = safe_introspection.attribute(process, "_target")
    name = f"{target.__module__}.{target.__name__}" if type(target) is FunctionType else ""
    spawn_index = process._args[1] if name == "torch.multiprocessing.spawn._wrap" else None
    is_loader_worker = name.endswith("worker._worker_loop")
    introduce(ChildStarted(spawn_index, is_loader_worker))
    for observer in loader_worker_observers if is_loader_worker else ():
        notify(observer, process)
    observe_once(process, "run", failed=_child_failed, after=_worker_ended if is_loader_worker else None)


def _child_launched(_: None, popen: Any, *__: Any) -> None:
    emit_routine(ChildLaunched(popen.pid))


def _child_reaped(_: Any, popen: Any, *__: Any, **___: Any) -> None:
    if popen.returncode is not None and popen not in _reaped:
        _reaped.add(popen)
        (emit if popen.returncode else emit_routine)(ChildExited(popen.pid, popen.returncode))


def _watch_multiprocessing(module: Any) -> None:
    # The spawn and forkserver classes inherit __init__ from this one.
    observe(module.Popen, "__init__", after=_child_launched)
    observe(module.Popen, "poll", after=_child_reaped)


def _cell_failed(_: Any, exc_tuple: Any = None, *__: Any, **___: Any) -> None:
    error = (exc_tuple or sys.exc_info())[1]
    if error and not isinstance(error, SystemExit):
        record_exception(error)


def _thread_failed(*_: Any) -> None:
    error = sys.exc_info()[1]
    if error and not isinstance(error, SystemExit):
        record_exception(error, in_thread=True)


def _thread_starting(thread: Any) -> None:
    # Unlike threading.excepthook, which it calls, a script does not replace this.
    observe(thread, "_invoke_excepthook", before=_thread_failed)


def watch_threads() -> None:
    when_imported("threading", lambda m: observe(m.Thread, "start", before=_thread_starting))


def install() -> None:
    sys.addaudithook(_audit)
    when_imported("multiprocessing.process", lambda m: observe(m.BaseProcess, "_bootstrap", before=_child_started))
    when_imported("multiprocessing.popen_fork", _watch_multiprocessing)
    when_imported("multiprocessing.popen_forkserver", lambda m: observe(m.Popen, "poll", after=_child_reaped))
    when_imported("subprocess", lambda m: observe(m.Popen, "_handle_exitstatus", after=_child_reaped))
    when_imported(
        "IPython.core.interactiveshell", lambda m: observe(m.InteractiveShell, "showtraceback", before=_cell_failed)
    )
