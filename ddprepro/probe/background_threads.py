"""Which of a rank's other threads could yet make the call that its peers wait for."""

from __future__ import annotations

import os
import sys
from types import CodeType

from .library_frames import is_library_file

# Where the threads start that only ever do one chore: a file's ending, and a function in it.
_HOUSEKEEPING = (
    ("tqdm/_monitor.py", "run"),
    ("tensorboard/summary/writer/event_file_writer.py", "run"),
    ("tensorboardX/event_file_writer.py", "run"),
    ("rich/live.py", "run"),
    ("callbacks/progress/rich_progress.py", "run"),  # Lightning's
    ("strategies/launchers/subprocess_script.py", "run"),  # Lightning's
    ("logging/handlers.py", "_monitor"),
    ("multiprocessing/queues.py", "_feed"),
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_health_monitor"),
    ("torch/_inductor/compile_worker/timer.py", "check"),
)


def _is_harmless(stack: list[CodeType]) -> bool:
    if not all(is_library_file(code.co_filename) for code in stack):
        return False
    if stack[0].co_filename.startswith(os.path.dirname(__file__)):
        return True  # one of the probe's own threads
    if stack[-1].co_name == "_worker" and stack[-1].co_filename.endswith("concurrent/futures/thread.py"):
        return True  # a pool's idle worker, which only another thread can give work to
    start = next((code for code in stack if not code.co_filename.endswith("/threading.py")), stack[-1])
    return any(start.co_filename.endswith(file) and start.co_name == function for file, function in _HOUSEKEEPING)


def that_could_call(stacks: dict[int, list[tuple[CodeType, int]]]) -> list[str]:
    able = [thread for thread, stack in stacks.items() if not _is_harmless([code for code, _ in stack])]
    names = {thread.ident: thread.name for thread in sys.modules["threading"].enumerate()} if able else {}
    return [names.get(thread, "unnamed")[:100] for thread in able[:3]]
