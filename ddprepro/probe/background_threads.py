"""Tells which of a rank's other threads could still issue the collective that the other ranks wait for."""

from __future__ import annotations

import sys
from types import CodeType

from .library_frames import PROBE_FOLDER, is_library_file

# Threads that start in these functions never issue a collective. Each entry is the end of a path and a function.
_HOUSEKEEPING_THREADS = (
    ("tqdm/_monitor.py", "run"),
    ("tensorboard/summary/writer/event_file_writer.py", "run"),
    ("tensorboardX/event_file_writer.py", "run"),
    ("rich/live.py", "run"),
    ("callbacks/progress/rich_progress.py", "run"),  # in Lightning
    ("strategies/launchers/subprocess_script.py", "run"),  # in Lightning
    ("logging/handlers.py", "_monitor"),
    ("multiprocessing/queues.py", "_feed"),
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_health_monitor"),
    ("torch/_inductor/compile_worker/timer.py", "check"),
)


def _is_housekeeping(stack: list[CodeType]) -> bool:
    if not all(is_library_file(code.co_filename) for code in stack):
        return False
    if stack[0].co_filename.startswith(PROBE_FOLDER):
        return True
    if stack[-1].co_name == "_worker" and stack[-1].co_filename.endswith("concurrent/futures/thread.py"):
        return True  # It is an idle worker of a thread pool, and only another thread can give it work.
    start = next((code for code in stack if not code.co_filename.endswith("/threading.py")), stack[-1])
    return any(start.co_filename.endswith(file) and start.co_name == name for file, name in _HOUSEKEEPING_THREADS)


def thread_names() -> dict[int, str]:
    return {thread.ident: thread.name for thread in sys.modules["threading"].enumerate()}


def active_thread_names(stacks: dict[int, list[tuple[CodeType, int]]]) -> list[str]:
    """Return the names of up to three of these threads that do more than housekeeping."""
    active = [thread for thread, stack in stacks.items() if not _is_housekeeping([code for code, _ in stack])]
    names = thread_names() if active else {}
    return [names.get(thread, "unnamed")[:100] for thread in active[:3]]
