"""Publishes the stack of a DataLoader worker while it loads data, to explain why its rank is waiting."""

import _thread
import time
from typing import Any

from ... import process_failures, stack_frames, stack_snapshots
from ...callbacks import call_safely
from ...event_log import publish
from ...library_frames import is_idle_worker
from ...protocol import WorkerSnapshot

_INTERVAL_SECONDS = 1.0


def _take_snapshots(thread: int, rank_pid: int) -> None:
    was_loading = False
    while True:
        time.sleep(_INTERVAL_SECONDS)
        stack = stack_snapshots.all_thread_stacks().get(thread)
        if not stack:
            return
        is_loading = not is_idle_worker([code.co_name for code, _ in stack])
        if is_loading or was_loading:
            frames = stack_frames.to_frames(stack_frames.user_positions(stack)) if is_loading else []
            publish("worker", WorkerSnapshot(rank_pid, frames))
        was_loading = is_loading


def _start_snapshots(process: Any) -> None:
    _thread.start_new_thread(call_safely, (_take_snapshots, _thread.get_ident(), process._parent_pid))


def install() -> None:
    process_failures.on_loader_worker_start.add(_start_snapshots)
