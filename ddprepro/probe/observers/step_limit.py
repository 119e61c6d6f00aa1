"""Under --steps, blocks the thread that took the last optimizer step, until the harness kills the job.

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

from .. import background_threads, patch_table, stack_snapshots, training_events
from ..callbacks import call_safely
from ..event_log import count_markers, create_marker, emit, process_file
from ..probe_state import probe_state
from ..protocol import BLOCKED_MARK, IDLE_MARK, LIMIT_MARK, STEPS_VARIABLE, StepLimitReached
from . import flush_files
from .training import deferred_reads

_SECONDS_FOR_OTHER_RANKS = 20.0
_SECONDS_FOR_OTHER_NODES = 2.0
_SECONDS_FOR_THREADS_WITHOUT_HARNESS = 30.0
_POLL_SECONDS = 0.05
_blocked_threads: set[int] = probe_state.container(set)


def _wait_for_other_ranks() -> None:
    """Let the other ranks finish this step, so that their weights can be compared after it."""
    c10d = sys.modules.get(patch_table.C10D)
    world_size = c10d.get_world_size() if c10d and c10d.is_initialized() else 1
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    while count_markers(LIMIT_MARK) < local_size and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if local_size < world_size:
        time.sleep(_SECONDS_FOR_OTHER_NODES)


def _has_active_threads() -> bool:
    stacks = stack_snapshots.all_thread_stacks()
    return bool(background_threads.active_thread_names({key: stacks[key] for key in stacks.keys() - _blocked_threads}))


def _keep_files_flushed() -> None:
    """Keep the process's files complete until the harness kills it. Return if the harness has gone."""
    call_safely(flush_files.flush_files)
    archives = flush_files.find_open_archives()
    call_safely(_wait_for_other_ranks)
    emit(StepLimitReached())
    create_marker(BLOCKED_MARK)
    is_idle = False
    while os.path.exists(process_file(BLOCKED_MARK)):
        if not is_idle and not _has_active_threads():
            is_idle = True
            call_safely(flush_files.flush_files, archives)
            create_marker(IDLE_MARK)
        call_safely(flush_files.flush_if_job_is_ending, archives)
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + _SECONDS_FOR_THREADS_WITHOUT_HARNESS
    while _has_active_threads() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    call_safely(flush_files.flush_files, archives)


def _flush_then_kill_process() -> None:
    call_safely(_keep_files_flushed)
    os.kill(os.getpid(), signal.SIGKILL)


def _after_step(_: Any, steps: int) -> None:
    if steps < float(os.environ.get(STEPS_VARIABLE) or "inf"):  # A warm start sets the limit after `install`.
        return
    call_safely(deferred_reads.read_remaining)
    # A launcher that loses its peers sends SIGTERM, which must not end a thread that is saving.
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # No signal interrupts the wait below, so none of the script's handlers runs in this thread.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _blocked_threads.add(_thread.get_ident())
    if len(_blocked_threads) == 1:
        create_marker(LIMIT_MARK)
        _thread.start_new_thread(_flush_then_kill_process, ())
    never_released = _thread.allocate_lock()
    never_released.acquire()
    never_released.acquire()


def install() -> None:
    if os.environ.get(STEPS_VARIABLE):
        flush_files.flush_on_request()
        training_events.after_step.add(_after_step)
