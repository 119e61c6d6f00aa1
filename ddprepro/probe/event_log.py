"""The evidence folder: two append-only logs that every process shares, and a few small files per process.

The logs have limits, so that a job of any length fits in a small folder. As `events` grows it stops taking the comings
and goings of processes, and then anything that is not from a rank.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time

from .protocol import (
    EVENTS,
    MEASUREMENTS,
    ChildExited,
    Event,
    ProbeError,
    ProcessGroupInitialized,
    ProcessStarted,
    as_line,
)

_ROOM_FOR_ROUTINE = 1_000_000
_ROOM_FOR_ANY_PROCESS = 4_000_000
_ROOM_FOR_RANKS = 6_000_000
_ROOM_FOR_MEASUREMENTS = 36_000_000

_folder = ""
_log = -1
_log_inode = -1
_faulty: set[str] = set()
_said: list[Event] = []
_introduction: list[bytes] = []  # held back until this process has something else to say
_is_rank = False


def record_into(folder: str) -> None:
    global _folder
    _folder = folder
    announce_process()


def _open_log(name: str) -> int:
    return os.open(os.path.join(_folder, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _event_log() -> int:
    """Held open, because a process that has run out of descriptors must still be able to say so."""
    global _log, _log_inode
    # A program that closes every descriptor may have reused this number for a file of its own.
    with contextlib.suppress(OSError):
        if os.fstat(_log).st_ino == _log_inode:
            return _log
    _log = _open_log(EVENTS)
    _log_inode = os.fstat(_log).st_ino
    return _log


def note_loss(error: OSError | None) -> None:
    """Renaming the harness's file works even on a full disk. No error means that a log is at its limit."""
    if error and not error.errno:
        raise error  # not the system's, but such as the TimeoutError of the program's own signal handler
    with contextlib.suppress(OSError):
        os.rename(os.path.join(_folder, "intact"), os.path.join(_folder, f"lost.{error.errno if error else 0}"))


def stamped(event: Event) -> dict[str, object]:
    return as_line(event, os.getpid(), time.time())


def _line(event: Event) -> bytes:
    return json.dumps(stamped(event), default=vars).encode() + b"\n"


def _append(log: int, lines: bytes, room: int) -> bool:
    if os.fstat(log).st_size + len(lines) > room:
        return False
    if os.write(log, lines) < len(lines):
        raise OSError(errno.ENOSPC, "a short write")
    return True


def _log_event(lines: bytes, room: int) -> bool:
    try:
        return bool(_folder) and _append(_event_log(), lines, room)
    except OSError as error:
        note_loss(error)
        return False


def emit(event: Event) -> None:
    global _is_rank
    _is_rank |= isinstance(event, ProcessGroupInitialized)
    room = _ROOM_FOR_RANKS if _is_rank and not isinstance(event, ChildExited) else _ROOM_FOR_ANY_PROCESS
    if _log_event(b"".join([*_introduction, _line(event)]), room):
        _introduction.clear()
    elif _folder:
        note_loss(None)


def emit_once(event: Event) -> None:
    if event not in _said:
        _said.append(event)
        emit(event)


def emit_routine(event: Event) -> None:
    _log_event(_line(event), _ROOM_FOR_ROUTINE)


def introduce(event: Event) -> None:
    line = _line(event)
    if not _log_event(line, _ROOM_FOR_ROUTINE):
        _introduction.append(line)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def announce_process() -> None:
    global _is_rank
    _is_rank = False
    _introduction.clear()
    rank = _number("RANK") if "LOCAL_RANK" in os.environ else None
    introduce(ProcessStarted(os.getppid(), rank, _number("WORLD_SIZE"), _number("TORCHELASTIC_RESTART_COUNT")))


def measure(event: Event) -> bool:
    """Logs what is to be compared between ranks, apart from the events, so that it cannot crowd out a failure."""
    try:
        with open(_open_log(MEASUREMENTS), "ab") as log:
            if _append(log.fileno(), _line(event), _ROOM_FOR_MEASUREMENTS):
                return True
        note_loss(None)
    except OSError as error:
        note_loss(error)
    return False


def scratch_file(name: str) -> str:
    return os.path.join(_folder, name)


def _own_file(name: str) -> str:
    return scratch_file(f"{os.getpid()}.{name}")


def append_to(path: str, value: object) -> None:
    try:
        with open(path, "a") as file:
            file.write(json.dumps(value, default=vars) + "\n")
    except OSError as error:
        note_loss(error)


def mark(name: str) -> None:
    """An empty file, which a full disk still has room for."""
    with contextlib.suppress(OSError):
        open(_own_file(name), "w").close()


def count_marks(name: str) -> int:
    return sum(entry.endswith(f".{name}") for entry in os.listdir(_folder))


def publish(name: str, value: object) -> None:
    """Replace this process's latest `name`, for facts that change too often to log."""
    if not _folder:
        return
    path = _own_file(name)
    try:
        with open(path + ".new", "w") as file:
            file.write(json.dumps(value, default=vars))
        os.replace(path + ".new", path)
    except OSError as error:
        note_loss(error)


def report_fault(topic: str, error: Exception) -> None:
    """A fault in the probe is reported, once, and never reaches the program under test."""
    if topic not in _faulty:
        _faulty.add(topic)
        emit(ProbeError(topic, f"{type(error).__name__}: {error}"[:500]))
