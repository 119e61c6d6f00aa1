"""Writes to the scratch folder: two append-only logs that all processes share, and a few small files per process.

The logs have size limits, so that a job of any length fits in a small folder. As the event log grows, it first stops
taking the starts and clean exits of processes, and later any event that is not from a rank.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time

from . import protocol
from .error_topics import Topic
from .protocol import Event

_MAX_BYTES_FOR_ROUTINE_EVENTS = 1_000_000
_MAX_BYTES_FOR_ANY_PROCESS = 4_000_000
_MAX_BYTES_FOR_RANKS = 6_000_000
_MAX_BYTES_FOR_MEASUREMENTS = 36_000_000


class _Log:
    """This process's connection to the event log. A forked child keeps it, so it is not part of the ProbeState."""

    folder = ""
    descriptor = inode = -1
    is_rank = False


_log = _Log()
_failed_topics: set[Topic] = set()
_emitted_once: list[Event] = []
_held_back: list[bytes] = []  # routine lines that did not fit, and are written before this process's next event


def record_into(folder: str) -> None:
    _log.folder = folder
    announce_process()


def scratch_file(name: str) -> str:
    return os.path.join(_log.folder, name)


def _open_log(name: str) -> int:
    return os.open(scratch_file(name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _event_log_descriptor() -> int:
    """Return the log's descriptor. It stays open, so that a process with no descriptors left can still report that."""
    # A job that closes every descriptor may have reused this number for a file of its own.
    with contextlib.suppress(OSError):
        if os.fstat(_log.descriptor).st_ino == _log.inode:
            return _log.descriptor
    _log.descriptor = _open_log(protocol.EVENTS)
    _log.inode = os.fstat(_log.descriptor).st_ino
    return _log.descriptor


def report_lost_data(error: OSError | None) -> None:
    """Tell the harness that something was not recorded. None means that a log is at its size limit.

    The probe renames a file that the harness made, because that works even on a full disk.
    """
    if error and not error.errno:
        raise error  # It is not from the system. It may be the TimeoutError of the job's own signal handler.
    with contextlib.suppress(OSError):
        os.rename(scratch_file("intact"), scratch_file(f"lost.{error.errno if error else 0}"))


def with_pid_and_time(event: Event) -> dict[str, object]:
    return protocol.as_line(event, os.getpid(), time.time())


def _encode(event: Event) -> bytes:
    return json.dumps(with_pid_and_time(event), default=vars).encode() + b"\n"


def _append(descriptor: int, lines: bytes, max_bytes: int) -> bool:
    if os.fstat(descriptor).st_size + len(lines) > max_bytes:
        return False
    if os.write(descriptor, lines) < len(lines):
        raise OSError(errno.ENOSPC, "a short write")
    return True


def _append_to_event_log(lines: bytes, max_bytes: int) -> bool:
    try:
        return bool(_log.folder) and _append(_event_log_descriptor(), lines, max_bytes)
    except OSError as error:
        report_lost_data(error)
        return False


def emit(event: Event) -> None:
    _log.is_rank |= isinstance(event, protocol.ProcessGroupInitialized)
    is_about_a_rank = _log.is_rank and not isinstance(event, protocol.ChildExited)
    max_bytes = _MAX_BYTES_FOR_RANKS if is_about_a_rank else _MAX_BYTES_FOR_ANY_PROCESS
    if _append_to_event_log(b"".join([*_held_back, _encode(event)]), max_bytes):
        _held_back.clear()
    elif _log.folder:
        report_lost_data(None)


def emit_once(event: Event) -> None:
    if event not in _emitted_once:
        _emitted_once.append(event)
        emit(event)


def emit_routine(event: Event, hold_back: bool = False) -> None:
    """Log an event that may be dropped. With `hold_back`, it is still written if this process logs a later event."""
    line = _encode(event)
    if not _append_to_event_log(line, _MAX_BYTES_FOR_ROUTINE_EVENTS) and hold_back:
        _held_back.append(line)


def _integer_variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def announce_process() -> None:
    _log.is_rank = False
    _held_back.clear()
    rank = _integer_variable("RANK") if "LOCAL_RANK" in os.environ else None
    world_size, restarts = map(_integer_variable, ("WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))
    emit_routine(protocol.ProcessStarted(os.getppid(), rank, world_size, restarts), hold_back=True)


def log_measurement(event: Event) -> bool:
    """Log data that is to be compared between ranks. It has its own log, so that it cannot crowd out a failure."""
    try:
        with open(_open_log(protocol.MEASUREMENTS), "ab") as log:
            if _append(log.fileno(), _encode(event), _MAX_BYTES_FOR_MEASUREMENTS):
                return True
        report_lost_data(None)
    except OSError as error:
        report_lost_data(error)
    return False


def process_file(name: str) -> str:
    return scratch_file(f"{os.getpid()}.{name}")


def append_json(path: str, value: object) -> None:
    try:
        with open(path, "a") as file:
            file.write(json.dumps(value, default=vars) + "\n")
    except OSError as error:
        report_lost_data(error)


def create_marker(name: str) -> None:
    """Create the empty file PID.NAME, for which even a full disk has room."""
    with contextlib.suppress(OSError):
        open(process_file(name), "w").close()


def count_markers(name: str) -> int:
    return sum(entry.endswith(f".{name}") for entry in os.listdir(_log.folder))


def publish(name: str, value: object) -> None:
    """Replace the file PID.NAME with the latest value of something that changes too often to log."""
    if not _log.folder:
        return
    path = process_file(name)
    try:
        with open(path + ".new", "w") as file:
            file.write(json.dumps(value, default=vars))
        os.replace(path + ".new", path)
    except OSError as error:
        report_lost_data(error)


def report_probe_error(topic: Topic, message: str) -> None:
    """Log the first error of each topic. The checks that need the topic are then reported as not checked."""
    if topic not in _failed_topics:
        _failed_topics.add(topic)
        emit(protocol.ProbeError(topic, message[:500]))
