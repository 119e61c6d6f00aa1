"""Records each process's uncaught exception and exit status, even if torch or IPython catches the exception."""

from __future__ import annotations

import os
import sys
import weakref
from traceback import walk_tb
from typing import Any, Callable

from . import patch_table, safe_introspection, stack_frames
from .callbacks import Callbacks, call_safely, is_from_a_signal_handler
from .error_topics import Topic
from .event_log import emit, emit_routine
from .library_frames import PROBE_FOLDER
from .protocol import CHECK_VARIABLE, ChildExited, ChildLaunched, ChildStarted, ProbeError, UncaughtException
from .wrapping import CallCallbacks, observe_next_call, wrap

_MAX_MESSAGE_LENGTH = 8000
_exited_children: weakref.WeakSet[Any] = weakref.WeakSet()
on_exception: Callbacks[Callable[[BaseException], None]] = Callbacks()
on_child_end: Callbacks[Callable[[], None]] = Callbacks()  # A forked child runs no exit handlers.
on_loader_worker_start: Callbacks[Callable[[Any], None]] = Callbacks()  # given the multiprocessing.Process
on_loader_worker_end: Callbacks[Callable[[], None]] = Callbacks()
on_file_open: Callbacks[Callable[[Any, int], None]] = Callbacks()  # given the path and the flags


def _is_from_the_probe(error: BaseException, message: str) -> bool:
    """Return True if the probe's own code raised the error, or if torch.compile could not trace that code."""
    if isinstance(error, (KeyboardInterrupt, RecursionError, MemoryError)) or is_from_a_signal_handler(error):
        return False  # These are raised in whatever code is running.
    if type(error).__module__.startswith("torch._dynamo"):
        return PROBE_FOLDER + os.sep in message
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    return bool(files) and files[-1].startswith(PROBE_FOLDER + os.sep)


def record_exception(error: BaseException | None, in_thread: bool = False) -> None:
    if error is None or isinstance(error, SystemExit):
        return
    try:
        message = str(error)
    except Exception:
        message = "<its __str__ failed>"
    if os.environ.get(CHECK_VARIABLE) and _is_from_the_probe(error, message):
        emit(ProbeError(Topic.EXCEPTIONS, f"{type(error).__name__}: {message}"[:500], is_fatal=True))
        return
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[: _MAX_MESSAGE_LENGTH // 2] + "\n...\n" + message[-_MAX_MESSAGE_LENGTH // 2 :]
    frames = stack_frames.traceback_frames(error.__traceback__)
    emit(UncaughtException(type(error).__name__, message, frames, in_thread))
    on_exception.notify(error)


def _audit_hook(event: str, args: tuple[Any, ...]) -> None:
    # Unlike sys.excepthook, an audit hook cannot be replaced by the script or by a library.
    if event == "sys.excepthook":
        call_safely(record_exception, args[2].with_traceback(args[3]))
    elif event == "open":
        on_file_open.notify(args[0], args[2])


def _on_child_error(error: BaseException) -> None:
    if not isinstance(error, SystemExit):
        record_exception(error)
    elif stack_frames.traceback_frames(error.__traceback__)[-1].function == patch_table.SPAWN_TARGET.name:
        record_exception(error.__context__)  # mp.spawn catches a rank's exception, and exits inside the handler.


def _after_child_runs(_: Any) -> None:
    on_child_end.notify()


def _before_child_runs(process: Any, *_: Any, **__: Any) -> None:
    target = safe_introspection.attribute(process, "_target")
    is_spawned_rank = target is not None and target is patch_table.SPAWN_TARGET.get()
    is_loader_worker = safe_introspection.function_name(target).endswith(f"worker.{patch_table.WORKER_TARGET.name}")
    emit_routine(ChildStarted(process._args[1] if is_spawned_rank else None, is_loader_worker), hold_back=True)
    callbacks = CallCallbacks(failed=_on_child_error)
    callbacks.add(after=_after_child_runs, failed=_after_child_runs)
    if is_loader_worker:
        on_loader_worker_start.notify(process)
        callbacks.add(after=lambda _: on_loader_worker_end.notify())
    observe_next_call(process, "run", callbacks)


def _after_child_launch(_: None, popen: Any, *__: Any) -> None:
    emit_routine(ChildLaunched(popen.pid))


def _after_child_poll(_: Any, popen: Any, *__: Any, **___: Any) -> None:
    if popen.returncode is not None and popen not in _exited_children:
        _exited_children.add(popen)
        log = emit if popen.returncode else emit_routine
        log(ChildExited(popen.pid, popen.returncode))


def _on_cell_error(_: Any, exc_tuple: Any = None, *__: Any, **___: Any) -> None:
    record_exception((exc_tuple or sys.exc_info())[1])


def _before_thread_start(thread: Any) -> None:
    # A script may replace threading.excepthook, but not this function, which calls it.
    callbacks = CallCallbacks(before=lambda *_: record_exception(sys.exc_info()[1], in_thread=True))
    thread._invoke_excepthook = wrap(thread._invoke_excepthook, callbacks)


def observe_threads() -> None:
    patch_table.THREAD_START.observe(before=_before_thread_start)


def install() -> None:
    sys.addaudithook(_audit_hook)
    patch_table.SPAWN_TARGET.require(__name__)
    patch_table.WORKER_TARGET.require(__name__)
    patch_table.PROCESS_BOOTSTRAP.observe(before=_before_child_runs)
    patch_table.POPEN_INIT.observe(after=_after_child_launch)
    patch_table.CELL_TRACEBACK.observe(before=_on_cell_error)
    for patch in (*patch_table.POPEN_POLL, patch_table.SUBPROCESS_EXIT):
        patch.observe(after=_after_child_poll)
