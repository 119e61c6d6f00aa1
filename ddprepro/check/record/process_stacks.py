"""Reading where a job's processes are when --timeout expires, if they have written no stack snapshot.

Only a rank writes snapshots, and only from its call of init_process_group on.
"""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from ddprepro.check.record.job_processes import descendants, is_alive, is_resource_tracker
from ddprepro.check.record.py_spy import StackUnavailable, take_snapshot
from ddprepro.check.record.rank_discovery import python_processes
from ddprepro.errors import UsageError
from ddprepro.evidence.recording import ProcessStack
from ddprepro.masking import Masker
from ddprepro.probe.library_frames import is_idle_worker
from ddprepro.text import one_line

_MAX_PROCESSES = 64
_MAX_SECONDS = 15.0


def _read_python(pid: int, command: str, base: Path) -> ProcessStack:
    try:
        return ProcessStack(pid, command, take_snapshot(pid, base).stack)
    except (StackUnavailable, PermissionError, UsageError) as error:
        return ProcessStack(pid, command, problem=str(error))


def read_process_stacks(
    supervisor_pid: int, known_pids: Collection[int], base: Path, masker: Masker
) -> list[ProcessStack]:
    """Return each Python process with its stack, and each other process that is not just the parent of another."""
    processes = [each for each in descendants(supervisor_pid) if each.pid not in known_pids and is_alive(each.pid)]
    pythons, deadline = set(python_processes(processes)), time.monotonic() + _MAX_SECONDS
    stacks: list[ProcessStack] = []
    for process in processes:
        if len(stacks) == _MAX_PROCESSES:
            break
        with contextlib.suppress(psutil.Error):
            command = one_line(" ".join(masker.command(process.cmdline())), 120)
            if process in pythons and time.monotonic() < deadline:
                stack = _read_python(process.pid, command, base)
                if not is_idle_worker([frame.function for frame in stack.frames]):
                    stacks.append(stack)
            elif not (process.children() or is_resource_tracker(process)):
                stacks.append(ProcessStack(process.pid, command))
    return stacks
