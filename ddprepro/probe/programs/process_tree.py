"""The processes under a subreaper, which even a daemonised grandchild cannot leave."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from typing import Iterator

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans(wanted: bool = True) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(wanted), 0, 0, 0)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    adopt_orphans()
    try:
        yield
    finally:
        adopt_orphans(False)


def returncode_of(status: int) -> int:
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _children_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            found.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    return found


def children() -> list[int]:
    return _children_by_parent().get(os.getpid(), [])


def everyone() -> list[int]:
    by_parent, family = _children_by_parent(), [os.getpid()]
    for pid in family:
        family.extend(by_parent.pop(pid, []))
    return family[1:]


def signal_all(number: int) -> None:
    for pid in everyone():
        send(pid, number)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def gone_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)


def kill_all() -> None:
    for _ in range(100):  # bounded, since a process stuck in a driver ignores even SIGKILL
        signal_all(signal.SIGKILL)
        if gone_within(0.1):
            return
