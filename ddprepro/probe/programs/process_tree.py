"""Listing, signalling and reaping the descendants of this process.

The caller is a subreaper (see prctl(2)), so even a grandchild that becomes a daemon stays its descendant.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from typing import Iterator

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans(enabled: bool = True) -> None:
    """Make this process a subreaper, which becomes the parent of each descendant whose own parent exits."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Make this process a subreaper until the block exits."""
    adopt_orphans()
    try:
        yield
    finally:
        adopt_orphans(False)


def open_wakeup_pipe(*signums: int) -> int:
    """Catch these signals, and return a file descriptor from which the number of each one that arrives can be read."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for signum in signums:
        signal.signal(signum, lambda *_: None)
    return reader


def returncode_of(status: int) -> int:
    """Convert a status from `os.waitpid` to a return code, which is negative for a signal, as in `subprocess`."""
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _children_by_parent() -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            by_parent.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    return by_parent


def children() -> list[int]:
    return _children_by_parent().get(os.getpid(), [])


def descendants() -> list[int]:
    by_parent = _children_by_parent()
    pids = [os.getpid()]
    for pid in pids:
        pids.extend(by_parent.pop(pid, []))
    return pids[1:]


def signal_all(signum: int) -> None:
    """Send a signal to every descendant of this process."""
    for pid in descendants():
        send_signal(pid, signum)


def send_signal(pid: int, signum: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signum)


def all_exit_within(seconds: float) -> bool:
    """Reap children for up to this time, and return True as soon as none is left."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.005)
    return True


def kill_all() -> None:
    """Kill every descendant. Give up after a while, because a process that is stuck in a driver survives SIGKILL."""
    for _ in range(100):
        signal_all(signal.SIGKILL)
        if all_exit_within(0.1):
            return
