"""Tracks a rank's process groups from creation to destruction. `new_group` is logged like a collective."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import zlib
from typing import Any, Callable

from ... import patch_table, process_failures, stack_frames, stack_snapshots
from ...callbacks import Callbacks
from ...patch_table import C10D
from ...patching import Patch
from ...probe_state import probe_state
from .. import step_counters
from .collective_log import GroupLog, RankLog, on_uncaught_exception, state

logs_by_id: dict[int, GroupLog] = probe_state.container(dict)  # by the id of torch's ProcessGroup
on_group_created: Callbacks[Callable[[Any, GroupLog], None]] = Callbacks()
on_group_destroyed: Callbacks[Callable[[Any], None]] = Callbacks()


def _ranks_by_group() -> dict[Any, dict[int, int]]:
    c10d = sys.modules[C10D]
    return dict(c10d._world.pg_group_ranks if hasattr(c10d, "_world") else c10d._pg_group_ranks)


def live_groups() -> list[tuple[Any, GroupLog]]:
    return [(group, logs_by_id[id(group)]) for group in _ranks_by_group() if id(group) in logs_by_id]


def collectives_in_default_group() -> int | None:
    log = logs_by_id.get(id(sys.modules[C10D].group.WORLD)) if logs_by_id else None
    return log.ring.count if log and log.ring else None


def _named_arguments(patch: Patch, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        return dict(inspect.signature(patch.get()).bind_partial(*args, **kwargs).arguments)
    except TypeError:  # torch is about to raise its own error.
        return {}


def _before_init(*args: Any, **kwargs: Any) -> None:
    if sys.modules[C10D].is_initialized():
        return
    if state.log:
        state.log.discard()
        state.log = None
    arguments = _named_arguments(patch_table.INIT_PROCESS_GROUP, args, kwargs)
    url = arguments.get("init_method") or "env://"
    state.job = os.environ.get("MASTER_PORT", "") if url == "env://" else url.partition("?")[0].rpartition(":")[2]
    given = {name: str(arguments.get(name, -1)) for name in ("rank", "world_size")}
    rank, world_size = (text if text.isdecimal() else os.environ.get(name.upper(), "") for name, text in given.items())
    if rank.isdecimal() and world_size.isdecimal():
        stack_snapshots.start(int(rank), int(world_size))


def _after_init(*_: Any, **__: Any) -> None:
    c10d = sys.modules[C10D]
    logs_by_id.clear()
    state.log = RankLog(c10d.get_rank(), c10d.get_world_size(), state.job)
    atexit.register(_before_destroy)
    _register_new_groups()
    for log in logs_by_id.values():
        log.open()  # An empty log tells a rank that has issued no collective from one that was not recorded.


def _register_new_groups(*_: Any, **__: Any) -> None:
    for group, ranks in _ranks_by_group().items():
        if state.log and id(group) not in logs_by_id and hasattr(group, "size") and len(ranks) > 1:
            logs_by_id[id(group)] = state.log.add_group(sorted(ranks, key=ranks.__getitem__))
            on_group_created.notify(group, logs_by_id[id(group)])


def _before_new_group(*args: Any, **kwargs: Any) -> None:
    arguments, log = _named_arguments(patch_table.NEW_GROUP, args, kwargs), state.log
    if not log or log.world_size == 1 or arguments.get("use_local_synchronization"):
        return
    ranks = range(log.world_size) if arguments.get("ranks") is None else arguments["ranks"]
    # Reading any other iterable could use it up.
    text = str(sorted(map(int, ranks)) if isinstance(ranks, (list, tuple, range, set)) else [])
    log.new_group_calls.write(stack_frames.caller_frame(), "new_group", shape=text, size=zlib.crc32(text.encode()))


def _before_destroy(group: Any = None) -> None:
    """Remove the probe's hooks. A hook must be gone before its group is freed, which may be after Python shuts down."""
    destroys_all = group is None or group is sys.modules[C10D].GroupMember.WORLD
    for live_group, _ in live_groups():
        if destroys_all or live_group is group:
            del logs_by_id[id(live_group)]
            on_group_destroyed.notify(live_group)


def _write_counters() -> None:
    if state.log:
        state.log.write_counters()


def install() -> None:
    step_counters.on_change.add(_write_counters)
    process_failures.on_exception.add(on_uncaught_exception)
    patch_table.INIT_PROCESS_GROUP.observe(_before_init, _after_init)
    patch_table.NEW_GROUP.observe(_before_new_group, _register_new_groups)
    patch_table.SPLIT_GROUP.observe(after=_register_new_groups)
    patch_table.DESTROY_PROCESS_GROUP.observe(before=_before_destroy)
