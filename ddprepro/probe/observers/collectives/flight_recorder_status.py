"""Which of a resting rank's collectives have not completed, from the Flight Recorder's status.

Under NCCL a call returns at once, so the stack does not show this. Unlike asking a call's handle, the status makes no
call to the device, which could spoil the capture of a graph.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any, Iterator

from ... import stack_snapshots
from ...protocol import Progress
from ...topics import Topic
from .. import step_counters
from . import process_groups
from .ddp_before_2_14 import sequence_number

TOPIC = Topic.COLLECTIVE_STATUS
_moves_at_last_sample = -1


def _dump(backend: str) -> Any:
    native = sys.modules["torch"]._C._distributed_c10d
    if backend == "gloo":
        return native._dump_fr_trace(False, False, True)
    if backend == "nccl":
        return native._dump_nccl_trace(False, False, True)
    return native._dump_fr_trace(False, False, True, backend)


def _statuses(own: Any) -> Iterator[dict[str, int]]:
    for device in getattr(own, "_device_types", ()):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError):  # not on this torch or backend
            yield from pickle.loads(_dump(own._get_backend(device).name()))["pg_status"].values()


def _unfinished(own: Any) -> int:
    """The recorder has its own numbers for groups, so a group's status is told by its count of calls."""
    issued = sequence_number(own)
    lags = set()
    for status in _statuses(own):
        enqueued, completed = (int(status[f"last_{what}_collective"]) for what in ("enqueued", "completed"))
        if issued and issued - enqueued in (0, 1):  # some releases number the calls from 0
            lags.add(issued if completed < 0 else enqueued - completed)
    return max(0, min(lags, default=0))


def _report(progress: Progress) -> None:
    global _moves_at_last_sample
    moves = step_counters.now.moves + step_counters.now.collectives
    is_resting, _moves_at_last_sample = moves == _moves_at_last_sample, moves
    for own, group in process_groups.living():
        if group.ring:
            unfinished = min(group.ring.count, _unfinished(own)) if is_resting else 0
            group.ring.note_unfinished(group.ring.count - unfinished + 1 if unfinished else 0)
            progress.unfinished += unfinished


def install() -> None:
    stack_snapshots.progress_reporters.append(_report)
