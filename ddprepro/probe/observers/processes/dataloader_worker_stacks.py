"""Where a DataLoader's worker is while it fetches, for when its rank waits in vain."""

from __future__ import annotations

import _thread
import time
from typing import Any

from ... import process_failures
from ... import stack_frames
from ... import stack_snapshots
from ...event_log import publish
from ...library_frames import is_idle_worker
from ...patching import notify
from ...protocol import WorkerSnapshot
from ...topics import Topic

TOPIC = Topic.DATALOADER_WORKERS
_INTERVAL = 1.0


def _sample(thread: int, rank_pid: int) -> None:
    was_at_work = False
    while True:
        time.sleep(_INTERVAL)
        stack = stack_snapshots.all_threads().get(thread)
        if not stack:
            return
        is_at_work = not is_idle_worker([code.co_name for code, _ in stack])
        if is_at_work or was_at_work:
            publish(
                "worker",
                WorkerSnapshot(
                    rank_pid, stack_frames.describe(stack_frames.own_positions(stack)) if is_at_work else []
                ),
            )
        was_at_work = is_at_work


def _start(process: Any) -> None:
    _thread.start_new_thread(notify, (_sample, _thread.get_ident(), process._parent_pid))


def install() -> None:
    process_failures.loader_worker_observers.append(_start)
