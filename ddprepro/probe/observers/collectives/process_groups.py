"""Follows a rank's process groups from their making to their end. The making of one is itself a call to compare."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import zlib
from typing import Any, Callable

from ... import process_failures
from ... import stack_snapshots
from ...patching import notify_all, observe, when_imported
from ...topics import Topic
from .. import step_counters
from .collective_log import CallLog
from .collective_log import Group
from .collective_log import note_fatal

TOPIC = Topic.PROCESS_GROUPS
_C10D = "torch.distributed.distributed_c10d"
_log: CallLog | None = None
_job = ""
by_id: dict[int, Group] = {}  # of torch's ProcessGroup
new_observers: list[Callable[[Any, Group], None]] = []
end_observers: list[Callable[[Any], None]] = []


def _members_by_group() -> dict[Any, dict[int, int]]:
    c10d = sys.modules[_C10D]
    return dict(c10d._world.pg_group_ranks if hasattr(c10d, "_world") else c10d._pg_group_ranks)


def living() -> list[tuple[Any, Group]]:
    return [(own, by_id[id(own)]) for own in _members_by_group() if id(own) in by_id]


def calls_in_default_group() -> int | None:
    group = by_id.get(id(sys.modules[_C10D].group.WORLD)) if by_id else None
    return group.ring.count if group and group.ring else None


def _arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind_partial(*args, **kwargs).arguments)
    except TypeError:  # torch is about to say so
        return {}


def _joining(*args: Any, **kwargs: Any) -> None:
    global _log, _job
    c10d = sys.modules[_C10D]
    if c10d.is_initialized():
        return
    if _log:
        _log.discard()
        _log = None
    given = _arguments(c10d.init_process_group, args, kwargs)
    method = given.get("init_method") or "env://"
    # It keeps apart the jobs that one command runs side by side, and must be the same on every node.
    _job = os.environ.get("MASTER_PORT", "") if method == "env://" else method.partition("?")[0].rpartition(":")[2]
    numbers = [str(given.get(name, -1)) for name in ("rank", "world_size")]
    rank, world_size = (
        number if number.isdecimal() else os.environ.get(variable, "")
        for number, variable in zip(numbers, ("RANK", "WORLD_SIZE"))
    )
    if rank.isdecimal() and world_size.isdecimal():
        stack_snapshots.start_sampling(int(rank), int(world_size))


def _joined(*_: Any, **__: Any) -> None:
    global _log
    c10d = sys.modules[_C10D]
    by_id.clear()
    _log = CallLog(c10d.get_rank(), c10d.get_world_size(), _job)
    atexit.register(_ending)
    _adopt_new_groups()
    for group in by_id.values():
        group.open()  # which tells a rank that has made no call from one that was not recorded


def _adopt_new_groups(*_: Any, **__: Any) -> None:
    for own, members in _members_by_group().items():
        if _log and id(own) not in by_id and hasattr(own, "size") and len(members) > 1:
            group = by_id[id(own)] = _log.add_group(sorted(members, key=members.__getitem__))
            notify_all(new_observers, own, group)


def _watch_making(c10d: Any, name: str) -> None:
    def making(*args: Any, **kwargs: Any) -> None:
        given = _arguments(getattr(c10d, name), args, kwargs)
        ranks = given.get("ranks")
        if not _log or _log.world_size == 1 or given.get("use_local_synchronization"):
            return
        # Anything but a list or the like could be used up by looking at it.
        is_plain = isinstance(ranks, (list, tuple, range, set))
        members = sorted(map(int, ranks or ())) if is_plain else range(_log.world_size) if ranks is None else ()
        text = str(list(members))
        _log.new_groups.write(sys._getframe(2), "new_group", shape=text, size=zlib.crc32(text.encode()))

    observe(c10d, name, before=making, after=_adopt_new_groups)


def _ending(group: Any = None) -> None:
    """A hook must be gone before its group is, which may be after the interpreter has shut down."""
    everything = group is None or group is sys.modules[_C10D].GroupMember.WORLD
    for own, _ in living():
        if everything or own is group:
            del by_id[id(own)]
            notify_all(end_observers, own)


def _note_tally() -> None:
    if _log:
        _log.note_tally()


def _forget() -> None:
    """A forked child shares its parent's rings."""
    global _log
    if _log:
        for group in _log.groups:
            group.ring = None
    _log = None
    by_id.clear()


def _watch(c10d: Any) -> None:
    observe(c10d, "init_process_group", before=_joining, after=_joined)
    _watch_making(c10d, "_new_group_with_tag" if hasattr(c10d, "_new_group_with_tag") else "new_group")
    observe(c10d, "destroy_process_group", before=_ending)
    if hasattr(c10d, "split_group"):
        observe(c10d, "split_group", after=_adopt_new_groups)


def install() -> None:
    os.register_at_fork(after_in_child=_forget)
    step_counters.change_observers.append(_note_tally)
    process_failures.exception_observers.append(note_fatal)
    when_imported(_C10D, _watch)
