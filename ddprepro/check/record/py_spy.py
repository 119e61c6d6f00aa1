"""Reading another process's stack with py-spy, which neither stops nor changes it."""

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

_SECONDS_FOR_A_DUMP = 5.0
_TRIES = 3  # a stack that changes while it is read gives an error


class NoStack(Exception):
    pass


class NotPermitted(NoStack):
    pass


def _program() -> str:
    beside_us = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    if program := shutil.which("py-spy", path=os.pathsep.join([*beside_us, os.environ.get("PATH", "")])):
        return program
    raise UsageError("py-spy is missing, though ddprepro depends on it; run: pip install py-spy")


def frame_at(file: str, line: int, function: str, base: Path) -> Frame:
    """With its source, if the file is here."""
    path = os.path.join(base, file)
    source = linecache.getline(path, line).strip()[:200] if file.endswith(".py") and os.path.isfile(path) else ""
    name = printable(function.rpartition(".")[2])
    return Frame(printable(file.removeprefix(f"{base}/")), line, name, printable(source))


def _dump(pid: int) -> Any:
    command = [_program(), "dump", "--json", "--nonblocking", "--pid", str(pid)]
    for _ in range(_TRIES):
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS_FOR_A_DUMP
            )
        except subprocess.TimeoutExpired:
            raise NoStack("py-spy gave no answer") from None
        if not result.returncode:
            return json.loads(result.stdout)
        said = result.stderr + result.stdout
        if "permission denied" in said.lower() or "not permitted" in said.lower():
            raise NotPermitted
    raise NoStack(one_line(said.strip().partition("\n")[0]))


def main_stack(pid: int, base: Path) -> list[Frame]:
    """Outermost frame first, without the probe's."""
    threads = [thread for thread in _dump(pid) if thread["frames"]]
    if not threads:
        raise NoStack("it is running no Python code")
    main = min(
        threads,
        key=lambda one: (
            one["os_thread_id"] != pid,
            one["thread_name"] != "MainThread",
            "threading.py" in one["frames"][-1]["filename"],
        ),
    )
    frames = [frame_at(one["filename"], one["line"], one["name"], base) for one in reversed(main["frames"])]
    return [frame for frame in frames if "ddprepro/probe/" not in frame.file]


def fetching_frames(stack: list[Frame]) -> list[Frame]:
    """The user's, in a DataLoader's worker; none if it is only waiting for its next indices."""
    names = [frame.function for frame in stack]
    is_fetching = "_worker_loop" in names and not is_idle_worker(names)
    return (user_frames(stack) or stack[-1:]) if is_fetching else []


def worker_stacks(rank_pid: int, base: Path, most: int) -> list[list[Frame]]:
    """Of a rank's DataLoader workers that are fetching."""
    stacks = []
    for child in psutil.Process(rank_pid).children(recursive=True)[:most]:
        with contextlib.suppress(NoStack):
            stacks.append(fetching_frames(main_stack(child.pid, base)))
    return list(filter(None, stacks))
