"""Reads from the Flight Recorder which of an idle rank's collectives have not completed.

Under NCCL a collective returns at once, so the stack does not show this. Unlike a question to the collective's handle,
the Flight Recorder's status makes no call to the device, which could break the capture of a CUDA graph.
"""

from __future__ import annotations

import contextlib
import pickle
from typing import Any, Iterator

from ... import patch_table, stack_snapshots
from ...protocol import Progress
from .. import step_counters
from . import process_groups
from .ddp_before_2_14 import sequence_number


def _dump(backend: str) -> Any:
    if backend == "nccl":
        return patch_table.NCCL_DUMP.get()(False, False, True)
    dump = patch_table.FLIGHT_RECORDER_DUMP.get()
    return dump(False, False, True) if backend == "gloo" else dump(False, False, True, backend)


def _statuses(group: Any) -> Iterator[dict[str, int]]:
    for device in getattr(group, "_device_types", ()):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError):  # This torch or backend has none.
            yield from pickle.loads(_dump(group._get_backend(device).name()))["pg_status"].values()


def _count_unfinished(group: Any) -> int:
    """Find the group's status by its count of collectives, because the recorder has its own numbers for groups."""
    issued = sequence_number(group)
    counts = set()
    for status in _statuses(group):
        enqueued, completed = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
        if issued and issued - enqueued in (0, 1):  # Some releases number the collectives from 0.
            counts.add(issued if completed < 0 else enqueued - completed)
    return max(0, min(counts, default=0))


def _report_unfinished(progress: Progress) -> None:
    for group, log in process_groups.live_groups():
        if log.ring:
            unfinished = min(log.ring.count, _count_unfinished(group)) if step_counters.state.is_idle else 0
            log.ring.write_first_unfinished(log.ring.count - unfinished + 1 if unfinished else 0)
            progress.unfinished += unfinished


def install() -> None:
    patch_table.FLIGHT_RECORDER_DUMP.require(__name__)
    patch_table.NCCL_DUMP.require(__name__)
    stack_snapshots.on_snapshot.add(_report_unfinished)
