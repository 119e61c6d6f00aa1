"""--steps: blocks the thread that took the last optimizer step, until the harness ends the job.

No exception is raised, so the script's `finally` blocks and exit handlers never run. Its other threads keep running,
so that they can finish writing a checkpoint.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from typing import Any

from .. import background_threads
from .. import stack_snapshots
from .. import training_events
from ..event_log import count_marks, emit, mark, scratch_file
from ..patching import notify
from ..protocol import BLOCKED_MARK, IDLE_MARK, LIMIT_MARK, STEPS_VARIABLE, StepLimitReached
from ..topics import Topic
from . import flush_files

TOPIC = Topic.STEP_LIMIT
_SECONDS_FOR_OTHER_RANKS = 20.0
_SECONDS_FOR_OTHER_NODES = 2.0
_SECONDS_FOR_THREADS_WITHOUT_HARNESS = 30.0
_POLL_SECONDS = 0.05
_blocked_threads: set[int] = set()


def _wait_for_other_ranks() -> None:
    """Let the other ranks finish this step, so that their weights can be compared after it."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    world_size = c10d.get_world_size() if c10d and c10d.is_initialized() else 1
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    while count_marks(LIMIT_MARK) < local_size and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if local_size < world_size:
        time.sleep(_SECONDS_FOR_OTHER_NODES)


def _has_working_threads() -> bool:
    others = {thread: stack for thread, stack in stack_snapshots.all_threads().items() if thread not in _blocked_threads}
    return bool(background_threads.that_could_call(others))


def _wait_for_the_end() -> None:
    """Keep the process's files complete until the harness kills it, or kill it if the harness has gone."""
    notify(flush_files.flush_files)
    archives = flush_files.open_archives()
    notify(_wait_for_other_ranks)
    emit(StepLimitReached())
    mark(BLOCKED_MARK)
    is_idle = False
    while os.path.exists(scratch_file(f"{os.getpid()}.{BLOCKED_MARK}")):
        if not is_idle and not _has_working_threads():
            is_idle = True
            notify(flush_files.flush_files, archives)
            mark(IDLE_MARK)
        notify(flush_files.flush_if_job_is_ending, archives)
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + _SECONDS_FOR_THREADS_WITHOUT_HARNESS
    while _has_working_threads() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    notify(flush_files.flush_files, archives)


def _wait_then_kill_process() -> None:
    notify(_wait_for_the_end)
    os.kill(os.getpid(), signal.SIGKILL)


def _after_step(_: Any, steps: int) -> None:
    if steps < int(os.environ[STEPS_VARIABLE]):
        return
    # A launcher that loses its peers sends SIGTERM, which must not end a thread that is saving.
    with contextlib.suppress(ValueError):  # only the main thread may set a handler
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # No signal interrupts the wait below, so none of the script's handlers runs in this thread.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _blocked_threads.add(_thread.get_ident())
    if len(_blocked_threads) == 1:
        mark(LIMIT_MARK)
        _thread.start_new_thread(_wait_then_kill_process, ())
    never_released = _thread.allocate_lock()
    never_released.acquire()
    never_released.acquire()


def install() -> None:
    if os.environ.get(STEPS_VARIABLE):
        flush_files.install()
        os.register_at_fork(after_in_child=_blocked_threads.clear)
        training_events.step_observers.append(_after_step)
