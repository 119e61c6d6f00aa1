"""Under --steps, writes out a process's buffered files, as Python would at exit, before the harness kills it."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
from typing import Any, Sequence

from .. import process_failures, stack_snapshots
from ..callbacks import call_safely
from ..event_log import create_marker, process_file, publish, scratch_file
from ..probe_state import probe_state
from ..protocol import ENDING_FILE, FLUSH_SIGNAL, FLUSHED_MARK, INHERITED, LIMIT_MARK, LOADER_WORKER_MARK

_BUFFERED_CLASSES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# A file of one of these classes is not valid until it is closed. An archive comes before the compressor under it.
_ARCHIVE_CLASSES = ("tarfile.TarFile", "zipfile.ZipFile", "h5py.File", "gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
_inherited_files: set[tuple[int, int]] = set()  # the descriptor and the inode of each file that was open at the fork


class _State:
    is_loader_worker = False
    has_flushed_for_the_end = False


_state = probe_state.section(_State)


def _note_inherited_files() -> None:
    """Note the files whose buffers this forked child shares with its parent. A flush would write their data twice."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            if descriptor > 2:  # multiprocessing flushes the standard streams before it forks.
                _inherited_files.add((descriptor, os.fstat(descriptor).st_ino))


def _instances_of(classes: Sequence[Any]) -> list[Any]:
    """Return the objects whose type is exactly one of these, in the order of the classes. A subclass is user code."""
    gc.unfreeze()  # get_objects leaves out what gc.freeze has set aside.
    order = {id(file_class): index for index, file_class in enumerate(classes)}
    return sorted((obj for obj in gc.get_objects() if id(type(obj)) in order), key=lambda obj: order[id(type(obj))])


def _is_inherited(file: Any) -> bool:
    for stream in (file, getattr(file, "fp", file), getattr(file, "fileobj", file)):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return (stream.fileno(), os.fstat(stream.fileno()).st_ino) in _inherited_files
    return False


def find_open_archives() -> list[Any]:
    names = (name.split(".") for name in _ARCHIVE_CLASSES)
    return _instances_of([getattr(sys.modules[module], name, None) for module, name in names if module in sys.modules])


def flush_files(archives: Sequence[Any] = ()) -> None:
    """Flush every buffered file, and then close the archives. A file that is closed or in use is left as it is."""
    for files, method in ((_instances_of(_BUFFERED_CLASSES), "flush"), (archives, "close")):
        for file in files:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if not _is_inherited(file):
                    getattr(file, method)()
    if archives:
        flush_files()


def flush_if_job_is_ending(archives: Sequence[Any] = ()) -> None:
    if not _state.has_flushed_for_the_end and os.path.exists(scratch_file(ENDING_FILE)):
        _state.has_flushed_for_the_end = True
        flush_files(archives)
        if _state.is_loader_worker:
            process_failures.on_loader_worker_end.notify()
        create_marker(FLUSHED_MARK)


def _on_flush_signal(*_: Any) -> None:
    call_safely(publish, INHERITED, sorted(_inherited_files))
    if _state.is_loader_worker:
        create_marker(LOADER_WORKER_MARK)
    call_safely(flush_if_job_is_ending if os.path.exists(scratch_file(ENDING_FILE)) else flush_files)


def _on_stack_snapshot(_: Any) -> None:
    """Flush from the snapshot thread, because a rank that waits in a collective runs no signal handler."""
    if not os.path.exists(process_file(LIMIT_MARK)):  # A rank at the step limit has its own thread for this.
        flush_if_job_is_ending()


def _on_loader_worker_start(_: Any) -> None:
    _state.is_loader_worker = True


def flush_on_request() -> None:
    signal.signal(FLUSH_SIGNAL, _on_flush_signal)
    os.register_at_fork(after_in_child=_note_inherited_files)
    stack_snapshots.on_snapshot.add(_on_stack_snapshot)
    process_failures.on_loader_worker_start.add(_on_loader_worker_start)
