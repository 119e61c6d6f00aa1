"""A rank's record of its collectives: a ring for each group, and RANK.PID.names, which describes groups and sites."""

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
from ...protocol import NEW_GROUP
from ...protocol import NotChecked
from ...protocol import ProcessGroupInfo
from ...topics import Topic
from .. import step_counters
from .call_sites import Site
from .call_sites import Sites

TOPIC = Topic.COLLECTIVE_LOG
_MAX_GROUPS = 32  # each ring holds a descriptor
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_fatal: type[BaseException] | None = None


@functools.lru_cache(512)
def _describe(
    operation: str, dtype: Any, shape: Any, size: int, reduce: str, root: int, key: str, selects: bool, handling: str
) -> tuple[bytes, bytes]:
    """As evidence.calls reads it, and the part of it that sound ranks share."""
    dtype_name = str(dtype or "").replace("torch.", "")
    shape_text = shape if isinstance(shape, str) else str(list(shape))
    words = [operation, dtype_name, shape_text[:36], size, reduce, root, int(selects), handling[:24], key[:32]]
    shared = (operation, size, root, dtype_name if operation in _REDUCING else "", reduce if reduce != "SUM" else "")
    return "\t".join(map(str, words)).encode(errors="replace"), repr(shared).encode()


def note_fatal(error: BaseException) -> None:
    """The calls of exit handlers are after-effects of it."""
    global _fatal
    if _thread.get_native_id() == os.getpid():
        _fatal = type(error)


def _is_alive(pid: str) -> bool:
    return os.path.exists(f"/proc/{pid}")


class CallLog:
    """For one init_process_group."""

    def __init__(self, rank: int, world_size: int, job: str) -> None:
        self.rank, self.world_size, self._job = rank, world_size, job
        self._stem = event_log.scratch_file(f"{rank}.{os.getpid()}")
        self.sites = Sites(self._name)
        self._made: Counter[tuple[int, ...]] = Counter()
        self.groups: list[Group] = []
        # A command may run any number of jobs, one after another.
        for path in glob.glob(glob.escape(event_log.scratch_file(f"{rank}.")) + "*.names"):
            if not _is_alive(path.split(".")[-2]):
                _remove(path[: -len(".names")])
        self.new_groups = Group(self, NEW_GROUP, [])

    def _name(self, described: object) -> None:
        event_log.append_to(f"{self._stem}.names", described)

    def add_group(self, members: list[int]) -> Group:
        """torch's own names for groups are no use: they differ once one rank has made a group too many."""
        self._made[tuple(members)] += 1
        is_everyone = members == list(range(self.world_size))
        return Group(self, str(self._made[tuple(members)]), [] if is_everyone else members)

    def open_ring(self, group: Group) -> RingBuffer | None:
        if len(self.groups) == _MAX_GROUPS:
            event_log.emit(
                NotChecked(Topic.COLLECTIVES, f"collectives were compared in a rank's first {_MAX_GROUPS} groups only")
            )
            return None
        try:
            ring = RingBuffer(f"{self._stem}.{len(self.groups)}.calls")
        except OSError as error:
            event_log.note_loss(error)
            return None
        self._name(ProcessGroupInfo(len(self.groups), self._job, self.rank, self.world_size, group.name, group.members))
        self.groups.append(group)
        return ring

    def note_tally(self) -> None:
        for group in self.groups:
            if group.ring:
                group.ring.note_tally(step_counters.counts)

    def discard(self) -> None:
        _remove(self._stem)


def _remove(stem: str) -> None:
    for path in glob.glob(glob.escape(stem) + ".*"):
        with contextlib.suppress(OSError):
            os.unlink(path)


class Group:
    def __init__(self, log: CallLog, name: str, members: list[int]) -> None:
        self.name, self.members = name, members
        self.ring: RingBuffer | None = None
        self._log, self._is_new = log, True

    def open(self) -> None:
        if self._is_new:
            self._is_new, self.ring = False, self._log.open_ring(self)

    def write(
        self,
        frame: FrameType | None,
        operation: str,
        dtype: Any = None,
        shape: Sequence[int] | str = "",
        size: int = 0,
        reduce: str = "",
        root: int = -1,
    ) -> Site | None:
        """`size` is what must be equal on every rank: bytes, or for a new group a checksum of its members."""
        step_counters.now.collectives += 1
        self.open()
        if not self.ring:
            return None
        site, key, selects = self._log.sites.look_up(frame)
        handling = sys.exc_info()[0] or _fatal
        described = _describe(
            operation, dtype, shape, size, reduce, root, key, selects, handling.__name__ if handling else ""
        )
        self.ring.add(site.number, *described, step_counters.counts)
        return site
