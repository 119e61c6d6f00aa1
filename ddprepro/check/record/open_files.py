"""The files that a job's processes have open for writing."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ddprepro.probe.protocol import INHERITED

POLL_SECONDS = 0.1
_NOT_ON_DISK = ("/proc/", "/sys/", "/dev/shm/torch_", "/dev/shm/sem.", "/dev/shm/nccl-")
_SECONDS_OF_A_PAUSE = 5.0
_MAX_SECONDS_FOR_A_SAVE = 30.0


@dataclass(frozen=True)
class OpenFile:
    pid: int
    path: str
    size: int
    modified_ns: int
    is_log: bool  # it is appended to, or is a standard stream
    is_data: bool  # this process opened it, and it does not end with a whole line of text


def processes_under(pid: int) -> list[psutil.Process]:
    """Return the descendants of a process, each parent before its children."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _inherited_files(pid: int, scratch: Path) -> list[list[int]]:
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads((scratch / f"{pid}.{INHERITED}").read_bytes()))
    return []


def _files_of(process: psutil.Process, scratch: Path) -> Iterator[OpenFile]:
    inherited = _inherited_files(process.pid, scratch)
    for file in process.open_files():
        if file.mode == "r" or file.path.startswith((f"{scratch.resolve()}/", *_NOT_ON_DISK)):
            continue
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/fd/{file.fd}", "rb", buffering=0) as reader:
            status = os.fstat(reader.fileno())
            tail = os.pread(reader.fileno(), 64, max(0, status.st_size - 64))
            is_text, is_log = tail.endswith(b"\n") and b"\0" not in tail, file.fd in (1, 2) or "a" in file.mode
            is_data = not is_text and [file.fd, status.st_ino] not in inherited
            yield OpenFile(process.pid, file.path, status.st_size, status.st_mtime_ns, is_log, is_data)


def open_files(processes: list[psutil.Process], scratch: Path) -> set[OpenFile]:
    """Return the files that are open for writing, other than logs."""
    found: set[OpenFile] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            found.update(_files_of(process, scratch))
    logs = {file.path for file in found if file.is_log}  # a process may hold a copy of a standard stream
    return {file for file in found if file.path not in logs}


def wait_for_saves(pid: int, scratch: Path) -> None:
    """Return when no process under `pid` is in the middle of writing a data file, or after a time limit."""
    deadline = time.monotonic() + _MAX_SECONDS_FOR_A_SAVE
    while time.monotonic() < deadline:
        times = [file.modified_ns / 1e9 for file in open_files(processes_under(pid), scratch) if file.is_data]
        if time.time() - max(times, default=0) > _SECONDS_OF_A_PAUSE:
            return
        time.sleep(POLL_SECONDS)
