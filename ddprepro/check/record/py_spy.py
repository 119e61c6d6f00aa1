"""Reading the stack of another process with py-spy, which does not pause or change that process."""

import contextlib
import json
import linecache
import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ddprepro.errors import UsageError
from ddprepro.evidence.rank_states import user_frames
from ddprepro.probe.library_frames import AUTOGRAD_FILES, AUTOGRAD_THREAD_NAME, is_idle_worker, is_unnamed_thread
from ddprepro.probe.protocol import MAX_SOURCE_CHARACTERS, Frame
from ddprepro.text import one_line, printable

_TIMEOUT_SECONDS = 5.0
_MAX_ATTEMPTS = 3  # py-spy fails if a stack changes while it is being read.
_DEVICE_WAIT_CALL = re.compile(r"\.(item|cpu|tolist|cuda|to|synchronize)\(")
Variables = dict[str, int | str]  # an integer's value, or the address of any other object, by the variable's name


class StackUnavailable(Exception):
    """py-spy could not read the stack of a process."""


@dataclass(frozen=True)
class PythonThread:
    """One thread in py-spy's output."""

    frames: list[Frame]  # outermost first
    is_main: bool
    may_be_autograd: bool  # On an accelerator, torch runs hooks and custom Functions in a thread of its own.
    variables: list[Variables] = field(default_factory=list)  # for each frame, if they were read


@dataclass(frozen=True)
class Snapshot:
    """The stack of a process, outermost frame first, and the local variables of each frame."""

    stack: list[Frame]
    variables: list[Variables]  # py-spy cannot read the variables of code outside a function.


def _py_spy_path() -> str:
    script_folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    if path := shutil.which("py-spy", path=os.pathsep.join([*script_folders, os.environ.get("PATH", "")])):
        return path
    raise UsageError("py-spy is not installed, but ddprepro needs it; run: pip install py-spy")


def frame_with_source(file: str, line: int, function: str, base: Path) -> Frame:
    """Return a Frame that includes its line of source, if the file exists on this machine."""
    path = os.path.join(base, file)
    text = linecache.getline(path, line) if file.endswith(".py") and os.path.isfile(path) else ""
    source = text.strip()[:MAX_SOURCE_CHARACTERS]
    name = printable(function.rpartition(".")[2])
    return Frame(printable(file.removeprefix(f"{base}/")), line, name, printable(source))


def _dump_threads(pid: int, with_variables: bool) -> Any:
    command = [_py_spy_path(), "dump", "--json", "--nonblocking", "--pid", str(pid), *["--locals"] * with_variables]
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


def _main_and_autograd_threads(threads: list[PythonThread]) -> list[PythonThread]:
    """Return the main thread, and the thread that runs its backward pass if that one is in Python code.

    If no thread is known to be the main thread, it is a guess.
    """
    threads = [thread for thread in threads if thread.frames]
    if not threads:
        return []
    main = max(threads, key=lambda thread: (thread.is_main, "threading.py" not in thread.frames[0].file))
    is_in_backward = main.frames[-1].file.endswith(AUTOGRAD_FILES)
    return [
        main,
        *[thread for thread in threads if is_in_backward and thread.may_be_autograd and thread is not main][:1],
    ]


def rank_stack(threads: list[PythonThread]) -> list[Frame]:
    """Return the stack of a rank, outermost frame first, as it would be if its backward pass ran in its main thread."""
    return [frame for thread in _main_and_autograd_threads(threads) for frame in thread.frames]


def _may_be_autograd_thread(pid: int, thread: Any) -> bool:
    try:
        return Path(f"/proc/{pid}/task/{thread['os_thread_id']}/comm").read_text().startswith(AUTOGRAD_THREAD_NAME)
    except OSError:  # Before Python 3.11, py-spy finds the thread's id only if it may pause the process.
        return is_unnamed_thread(thread["thread_name"])


def _variables(frame: Any) -> Variables:
    """Return what tells whether each variable was assigned. The value itself is kept only if it is an integer."""
    return {
        entry["name"]: int(entry["repr"]) if re.fullmatch(r"-?[0-9]{1,30}", entry["repr"] or "") else hex(entry["addr"])
        for entry in frame.get("locals") or ()
    }


def take_snapshot(pid: int, base: Path, with_variables: bool = False) -> Snapshot:
    """Read the stack of a rank or another process, without the probe's frames.

    Raise PermissionError if ptrace is not permitted, and StackUnavailable if py-spy fails for another reason.
    """
    threads = []
    for thread in _dump_threads(pid, with_variables):
        frames = [frame for frame in reversed(thread["frames"]) if "ddprepro/probe/" not in frame["filename"]]
        stack = [frame_with_source(frame["filename"], frame["line"], frame["name"], base) for frame in frames]
        is_main = thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread"
        threads.append(
            PythonThread(stack, is_main, _may_be_autograd_thread(pid, thread), list(map(_variables, frames)))
        )
    if not (chosen := _main_and_autograd_threads(threads)):
        raise StackUnavailable("the process is not running any Python code")
    return Snapshot(rank_stack(chosen), [variables for thread in chosen for variables in thread.variables])


def is_in_device_wait(stack: list[Frame]) -> bool:
    """Return True if the innermost line calls a function that makes the host wait for a GPU."""
    return "torch/cuda/" in stack[-1].file or bool(_DEVICE_WAIT_CALL.search(stack[-1].source))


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
            stacks.append(fetching_frames(take_snapshot(child.pid, base).stack))
    return list(filter(None, stacks))
