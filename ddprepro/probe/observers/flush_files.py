"""--steps: writes out what a process has buffered, as Python would at exit, before the harness kills it."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
from typing import Any, Sequence

from .. import process_failures
from .. import stack_snapshots
from ..event_log import mark, publish, scratch_file
from ..patching import notify, notify_all
from ..protocol import ENDING_FILE, FLUSH_SIGNAL, FLUSHED_MARK, INHERITED, LIMIT_MARK, LOADER_WORKER_MARK

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# A file of one of these classes is not valid until it is closed. An archive comes before the compressor under it.
_ARCHIVES = (
    *(("tarfile", "TarFile"), ("zipfile", "ZipFile"), ("h5py", "File")),
    *(("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile")),
)
_inherited: set[tuple[int, int]] = set()  # the descriptor and the inode of each file that was open at the fork
_is_loader_worker = _has_answered = False


def _identity(descriptor: int) -> tuple[int, int]:
    return descriptor, os.fstat(descriptor).st_ino


def _note_inherited_files() -> None:
    """A forked child has a copy of its parent's buffers, and to flush that copy would write the data twice."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if descriptor > 2:  # multiprocessing flushes the standard streams before it forks
                _inherited.add(_identity(descriptor))


def _instances(kinds: Sequence[Any]) -> list[Any]:
    """Return the objects whose type is exactly one of these, in the order of the types. A subclass is user code."""
    gc.unfreeze()  # get_objects leaves out what gc.freeze has set aside
    order = {id(kind): place for place, kind in enumerate(kinds)}
    return sorted((one for one in gc.get_objects() if id(type(one)) in order), key=lambda one: order[id(type(one))])


def _is_inherited(file: Any) -> bool:
    for stream in (file, getattr(file, "fp", file), getattr(file, "fileobj", file)):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return _identity(stream.fileno()) in _inherited
    return False


def open_archives() -> list[Any]:
    return _instances([getattr(sys.modules[module], name, None) for module, name in _ARCHIVES if module in sys.modules])


def flush_files(archives: Sequence[Any] = ()) -> None:
    """Flush every buffered file, and then close the archives. A file that is closed or in use raises, and is left."""
    for files, method in ((_instances(_BUFFERED), "flush"), (archives, "close")):
        for file in files:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if not _is_inherited(file):
                    getattr(file, method)()
    if archives:
        flush_files()


def flush_if_job_is_ending(archives: Sequence[Any] = ()) -> None:
    global _has_answered
    if not _has_answered and os.path.exists(scratch_file(ENDING_FILE)):
        _has_answered = True
        flush_files(archives)
        if _is_loader_worker:
            notify_all(process_failures.worker_end_observers)
        mark(FLUSHED_MARK)


def _on_flush_signal(*_: Any) -> None:
    notify(publish, INHERITED, sorted(_inherited))
    if _is_loader_worker:
        mark(LOADER_WORKER_MARK)
    notify(flush_if_job_is_ending if os.path.exists(scratch_file(ENDING_FILE)) else flush_files)


def _on_stack_sample(_: Any) -> None:
    """A rank that waits in a collective runs no signal handler. One that is at the limit has a thread for this."""
    if not os.path.exists(scratch_file(f"{os.getpid()}.{LIMIT_MARK}")):
        flush_if_job_is_ending()


def _on_loader_worker(_: Any) -> None:
    global _is_loader_worker
    _is_loader_worker = True


def install() -> None:
    signal.signal(FLUSH_SIGNAL, _on_flush_signal)
    os.register_at_fork(after_in_child=_note_inherited_files)
    stack_snapshots.progress_reporters.append(_on_stack_sample)
    process_failures.loader_worker_observers.append(_on_loader_worker)
