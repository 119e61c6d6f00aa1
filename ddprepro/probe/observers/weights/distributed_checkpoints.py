"""Records what each rank gives to a save of `torch.distributed.checkpoint`, and which optimizer state a load reads."""

from __future__ import annotations

import _thread
import re
import sys
from collections import Counter
from itertools import islice
from typing import Any

from ... import patch_table, stack_frames
from ...error_topics import Topic
from ...event_log import emit_once, log_measurement
from ...probe_state import probe_state
from ...protocol import DistributedLoad, DistributedSave, Frame, NotChecked, SavedValue
from ...safe_introspection import attribute, is_instance
from ..training import meshes
from . import saved_values

_MAX_SAVES = 4
_MAX_LOADS = 64
_MAX_VALUES = 1024
# BatchNorm's statistics, and the rank in a saved configuration, differ between the ranks of a correct job.
_KEYS_THAT_MAY_DIFFER = re.compile(r"(^|[._])(running_mean|running_var|num_batches_tracked|rank|process_index)$")


class _State:
    def __init__(self) -> None:
        self.saved_at: Frame | None = None  # An asynchronous save runs in a thread without the user's frames.
        self.saves: Counter[meshes.Ranks] = Counter()
        self.pending: dict[int, DistributedSave] = {}  # by thread
        self.loads = 0


_state = probe_state.section(_State)


def _not_checked(reason: str) -> None:
    emit_once(NotChecked(Topic.DISTRIBUTED_CHECKPOINTS, reason))


def _before_save(*_: Any, async_checkpointer_type: Any = None, **__: Any) -> None:
    if position := stack_frames.user_frame():
        _state.saved_at = position
    if attribute(async_checkpointer_type, "_name_") == "PROCESS":
        emit_once(DistributedSave(0, [], {}, _state.saved_at))
        _not_checked("An asynchronous save was not checked, because it ran in another process.")


def _before_write(*_: Any, process_group: Any = None, no_dist: bool = False, **options: Any) -> None:
    _state.pending.pop(_thread.get_ident(), None)
    if no_dist or not options.get("use_collectives", True) or not sys.modules[patch_table.C10D].is_initialized():
        return  # Each rank writes all of its own values.
    ranks = meshes.ranks_of_group(process_group)
    _state.saves[ranks] += 1
    if len(ranks) > 1 and _state.saves[ranks] <= _MAX_SAVES:
        _state.pending[_thread.get_ident()] = DistributedSave(_state.saves[ranks], list(ranks), {}, _state.saved_at)


def _after_write(*_: Any, **__: Any) -> None:
    if event := _state.pending.pop(_thread.get_ident(), None):
        log_measurement(event)
        _not_checked("A save was not checked, because it did not use torch's default planner.")


def _size_of(item: tuple[str, Any]) -> int:
    return int(item[1].numel()) if is_instance(item[1], sys.modules["torch"].Tensor) else 0


def _describe_values(state_dict: dict[str, Any]) -> dict[str, SavedValue]:
    """Describe the values that are not DTensors first, and of those the smallest, because they are most often lost."""
    items = [(key, value) for key, value in state_dict.items() if not _KEYS_THAT_MAY_DIFFER.search(str(key))]
    items.sort(key=lambda item: (meshes.is_dtensor(item[1]), _size_of(item)))
    if len(items) > _MAX_VALUES and not meshes.is_dtensor(items[_MAX_VALUES][1]):
        _not_checked(f"Only the smallest {_MAX_VALUES:,} values of a save were compared.")
    values, unreadable = {}, []
    for key, value in islice(items, _MAX_VALUES):
        try:
            values[str(key)] = saved_values.describe(value)
        except saved_values.UnreadableError:
            if type(value).__name__ != "ShardedTensor":  # Each rank writes its own shards of one.
                unreadable.append(f"{key} ({type(value).__name__})")
    if unreadable:
        _not_checked(f"These saved values could not be read, and were not compared: {', '.join(unreadable[:4])}.")
    return values


def _before_save_plan(state_dict: dict[str, Any], *_: Any, **__: Any) -> None:
    if event := _state.pending.pop(_thread.get_ident(), None):
        event.values = _describe_values(state_dict)
        log_measurement(event)


def _optimizers_in(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return the "state" of each optimizer's state dict in nested dictionaries, by the prefix of its keys."""
    if not is_instance(value, dict):
        return {}
    if dict.__contains__(value, "param_groups") and is_instance(dict.get(value, "state"), dict):
        return {prefix: dict.get(value, "state")}
    nested = (_optimizers_in(item, f"{prefix}{key}.") for key, item in dict.items(value) if type(key) in (str, int))
    return {name: state for found in nested for name, state in found.items()}


def _after_load_plan(_: Any, planner: Any) -> None:
    _state.loads += 1
    if _state.loads > _MAX_LOADS:
        return
    saved_keys = planner.metadata.state_dict_metadata
    read = {key[: match.start(1)] for key in planner.state_dict if (match := re.search(r"(?:^|\.)(state\.)", str(key)))}
    event = DistributedLoad([prefix.rstrip(".") for prefix in sorted(read)], {}, stack_frames.user_frame())
    for prefix, state in _optimizers_in(planner.original_state_dict).items():
        names = {key.rpartition(".")[2] for key in saved_keys if key.startswith(f"{prefix}state.")}
        if names and not state:
            event.unread[prefix.rstrip(".")] = sorted(names)[:8]
    log_measurement(event)


def install() -> None:
    patch_table.DISTRIBUTED_SAVE.observe(before=_before_save)
    patch_table.DISTRIBUTED_WRITE.observe(_before_write, _after_write)
    patch_table.SAVE_PLAN.observe(before=_before_save_plan)
    patch_table.LOAD_PLAN.observe(after=_after_load_plan)
