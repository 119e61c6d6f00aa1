"""Logs a rank's collectives: one ring buffer for each process group, and RANK.PID.names for groups and call sites."""

from __future__ import annotations

import _thread
import contextlib
import functools
import glob
import os
import sys
from collections import Counter
from types import FrameType
from typing import Any, Sequence

from ... import event_log
from ...collective_ring_buffer import RingBuffer
from ...error_topics import Topic
from ...probe_state import probe_state
from ...protocol import NEW_GROUP, NotChecked, ProcessGroupInfo
from .. import step_counters
from .call_sites import CallSiteTable, KnownSite

_MAX_GROUPS = 32  # Each ring buffer holds a file descriptor.
_REDUCING_OPERATIONS = ("all_reduce", "reduce", "reduce_scatter")


class _State:
    log: RankLog | None = None
    job = ""  # It keeps apart the jobs that one command runs side by side, and is the same on every node.
    uncaught_error: type[BaseException] | None = None


state = probe_state.section(_State)


@functools.lru_cache(512)
def _encode(
    operation: str,
    dtype: Any,
    shape: Any,
    size: int,
    reduce: str,
    root: int,
    key: str,
    is_lookup: bool,
    error: str,
    key_set: int,
) -> tuple[bytes, bytes]:
    """Return a collective's text, as the harness reads it, and the part of it that must be equal on every rank."""
    dtype_name = str(dtype or "").replace("torch.", "")
    shape_text = shape if isinstance(shape, str) else str(list(shape))
    fields = [operation, dtype_name, shape_text[:36], size, reduce, root, int(is_lookup), error[:24], key_set, key[:32]]
    shared_dtype = dtype_name if operation in _REDUCING_OPERATIONS else ""
    shared = (operation, size, root, shared_dtype, reduce if reduce != "SUM" else "")
    return "\t".join(map(str, fields)).encode(errors="replace"), repr(shared).encode()


def on_uncaught_exception(error: BaseException) -> None:
    """Note the error, so that collectives in exit handlers are known to follow from it."""
    if _thread.get_native_id() == os.getpid():
        state.uncaught_error = type(error)


def _remove_files(stem: str) -> None:
    for path in glob.glob(glob.escape(stem) + ".*"):
        with contextlib.suppress(OSError):
            os.unlink(path)


class RankLog:
    """The log of a rank from one init_process_group to the next."""

    def __init__(self, rank: int, world_size: int, job: str) -> None:
        self.rank, self.world_size, self._job = rank, world_size, job
        self._stem = event_log.scratch_file(f"{rank}.{os.getpid()}")
        self._log_name = functools.partial(event_log.append_json, f"{self._stem}.names")
        self.sites = CallSiteTable(self._log_name)
        self._groups_by_members: Counter[tuple[int, ...]] = Counter()
        self._rings: list[RingBuffer] = []
        # A command may run any number of jobs, one after another. Only the files of the last are kept.
        for path in glob.glob(glob.escape(event_log.scratch_file(f"{rank}.")) + "*.names"):
            if not os.path.exists(f"/proc/{path.split('.')[-2]}"):
                _remove_files(path[: -len(".names")])
        self.new_group_calls = GroupLog(self, NEW_GROUP, [])

    def add_group(self, members: list[int]) -> GroupLog:
        """Name a group by counting those with the same members. torch's names differ once a rank has an extra group."""
        self._groups_by_members[tuple(members)] += 1
        has_every_rank = members == list(range(self.world_size))
        return GroupLog(self, str(self._groups_by_members[tuple(members)]), [] if has_every_rank else members)

    def open_ring(self, group: GroupLog) -> RingBuffer | None:
        number = len(self._rings)
        if number == _MAX_GROUPS:
            reason = f"Only the first {_MAX_GROUPS} process groups of each rank were compared."
            event_log.emit_once(NotChecked(Topic.COLLECTIVES, reason))
            return None
        try:
            self._rings.append(RingBuffer(f"{self._stem}.{number}.calls"))
        except OSError as error:
            event_log.report_lost_data(error)
            return None
        self._log_name(ProcessGroupInfo(number, self._job, self.rank, self.world_size, group.name, group.members))
        return self._rings[-1]

    def write_counters(self) -> None:
        for ring in self._rings:
            ring.write_counters(step_counters.state.counts)

    def discard(self) -> None:
        _remove_files(self._stem)


class GroupLog:
    """The log of a rank's collectives in one process group. `members` is empty if the group has every rank."""

    def __init__(self, log: RankLog, name: str, members: list[int]) -> None:
        self.name, self.members, self._log = name, members, log
        self.ring: RingBuffer | None = None
        self._is_opened = False

    def open(self) -> None:
        if not self._is_opened:
            self._is_opened = True
            self.ring = self._log.open_ring(self)

    def write(
        self,
        frame: FrameType | None,
        operation: str,
        dtype: Any = None,
        shape: Sequence[int] | str = "",
        size: int = 0,
        reduce: str = "",
        root: int = -1,
    ) -> KnownSite | None:
        """Log a collective. `size` must be equal on every rank: it is bytes, or a checksum of a new group's members."""
        step_counters.state.collectives += 1
        if self._log is not state.log:  # A forked child shares its parent's ring buffers, and must not write to them.
            return None
        self.open()
        if not self.ring:
            return None
        site, key, key_set = self._log.sites.look_up(frame)
        is_lookup = site.loop_variable is not None and site.loop_variable.is_lookup_key
        error = sys.exc_info()[0] or state.uncaught_error
        error_name = error.__name__ if error else ""
        encoded = _encode(operation, dtype, shape, size, reduce, root, key, is_lookup, error_name, key_set)
        self.ring.add(site.number, *encoded, step_counters.state.counts)
        return site
