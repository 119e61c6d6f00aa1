"""Reading the stack of another process with py-spy, which does not pause or change that process."""

import contextlib
import json
import linecache
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import psutil

from ddprepro.errors import UsageError
from ddprepro.evidence.rank_states import user_frames
from ddprepro.probe.library_frames import is_idle_worker
from ddprepro.probe.protocol import Frame
from ddprepro.text import one_line, printable

_TIMEOUT_SECONDS = 5.0
_MAX_ATTEMPTS = 3  # py-spy fails if a stack changes while it is being read.


class StackUnavailable(Exception):
    """py-spy could not read the stack of a process."""


def _py_spy_path() -> str:
    script_folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    if path := shutil.which("py-spy", path=os.pathsep.join([*script_folders, os.environ.get("PATH", "")])):
        return path
    raise UsageError("py-spy is not installed, but ddprepro needs it; run: pip install py-spy")


def frame_with_source(file: str, line: int, function: str, base: Path) -> Frame:
    """Return a Frame that includes its line of source, if the file exists on this machine."""
    path = os.path.join(base, file)
    source = linecache.getline(path, line).strip()[:200] if file.endswith(".py") and os.path.isfile(path) else ""
    name = printable(function.rpartition(".")[2])
    return Frame(printable(file.removeprefix(f"{base}/")), line, name, printable(source))


def _dump_threads(pid: int) -> Any:
    command = [_py_spy_path(), "dump", "--json", "--nonblocking", "--pid", str(pid)]
    for _ in range(_MAX_ATTEMPTS):
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise StackUnavailable("py-spy timed out") from None
        if not result.returncode:
            return json.loads(result.stdout)
        output = result.stderr + result.stdout
        if "permission denied" in output.lower() or "not permitted" in output.lower():
            raise PermissionError(f"py-spy may not read process {pid}")
    raise StackUnavailable(one_line(output.strip().partition("\n")[0]))


def main_thread_stack(pid: int, base: Path) -> list[Frame]:
    """Return the stack of a process's main thread, outermost frame first, without the probe's frames.

    Raise PermissionError if ptrace is not permitted, and StackUnavailable if py-spy fails for another reason.
    """

    def likeness_to_main(thread: Any) -> tuple[bool, ...]:
        is_started_by_threading = "threading.py" in thread["frames"][-1]["filename"]
        return thread["os_thread_id"] == pid, thread["thread_name"] == "MainThread", not is_started_by_threading

    threads = [thread for thread in _dump_threads(pid) if thread["frames"]]
    if not threads:
        raise StackUnavailable("the process is not running any Python code")
    frames = max(threads, key=likeness_to_main)["frames"]
    stack = [frame_with_source(frame["filename"], frame["line"], frame["name"], base) for frame in reversed(frames)]
    return [frame for frame in stack if "ddprepro/probe/" not in frame.file]


def fetching_frames(stack: list[Frame]) -> list[Frame]:
    """Return the user's frames in a DataLoader worker's stack, or none if the worker is waiting for indices."""
    functions = [frame.function for frame in stack]
    is_fetching = "_worker_loop" in functions and not is_idle_worker(functions)
    return (user_frames(stack) or stack[-1:]) if is_fetching else []


def worker_stacks(rank_pid: int, base: Path, max_workers: int) -> list[list[Frame]]:
    """Return the stacks of a rank's DataLoader workers that are fetching a batch."""
    stacks = []
    for child in psutil.Process(rank_pid).children(recursive=True)[:max_workers]:
        with contextlib.suppress(StackUnavailable, PermissionError):
            stacks.append(fetching_frames(main_thread_stack(child.pid, base)))
    return list(filter(None, stacks))
