"""Listing the files that a job's processes have open for writing."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ddprepro.evidence.events import read_json_file
from ddprepro.probe.protocol import INHERITED

_NOT_ON_DISK = ("/proc/", "/sys/", "/dev/shm/torch_", "/dev/shm/sem.", "/dev/shm/nccl-")


@dataclass(frozen=True)
class OpenFile:
    """A file that one process has open for writing."""

    pid: int
    path: str
    size: int
    modified_ns: int
    is_log: bool  # True if it is open for appending, or is a standard stream
    is_data: bool  # True if this process opened it itself, and it does not end with a complete line of text


def _writable_files(process: psutil.Process, scratch: Path) -> Iterator[OpenFile]:
    # The probe lists the descriptor and the inode of each file that was already open when the process was forked.
    inherited = read_json_file(scratch / f"{process.pid}.{INHERITED}") or []
    for file in process.open_files():
        if file.mode == "r" or file.path.startswith((f"{scratch.resolve()}/", *_NOT_ON_DISK)):
            continue
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/fd/{file.fd}", "rb", buffering=0) as reader:
            status = os.fstat(reader.fileno())
            tail = os.pread(reader.fileno(), 64, max(0, status.st_size - 64))
            is_text = tail.endswith(b"\n") and b"\0" not in tail
            is_log = file.fd in (1, 2) or "a" in file.mode
            is_data = not is_text and [file.fd, status.st_ino] not in inherited
            yield OpenFile(process.pid, file.path, status.st_size, status.st_mtime_ns, is_log, is_data)


def open_files(processes: list[psutil.Process], scratch: Path) -> set[OpenFile]:
    """Return the files that the processes have open for writing, other than logs."""
    files: set[OpenFile] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            files.update(_writable_files(process, scratch))
    log_paths = {file.path for file in files if file.is_log}  # A process may also hold a copy of a standard stream.
    return {file for file in files if file.path not in log_paths}
