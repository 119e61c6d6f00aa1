"""Records the files to which a process saves tensors."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
import time
from collections import deque
from typing import Any, Iterator

from ... import patch_table, process_failures, stack_frames, training_events
from ...event_log import log_measurement, publish, with_pid_and_time
from ...probe_state import probe_state
from ...protocol import FileSaved
from ...safe_introspection import attribute, is_instance, named_parameters, path_text
from ..collectives import process_groups

_MAX_LOGGED_SAVES = 64  # Of the later saves, only the last few are kept.
_MAX_ITEMS = 10_000  # of a saved object
_MAX_SIZES = 16
_MAX_DEPTH = 4
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".pickle", ".npy", ".npz")


class _State:
    def __init__(self) -> None:
        self.saves = 0
        self.latest_saves: deque[object] = deque(maxlen=8)
        self.latest_reads: deque[tuple[str, float]] = deque(maxlen=32)  # a path, and when it was opened for reading


_state = probe_state.section(_State)


def _items_in(value: Any, depth: int = 0) -> Iterator[Any]:
    yield value
    if is_instance(value, sys.modules["torch"].nn.Module):
        yield from named_parameters(value).values()
    elif depth < _MAX_DEPTH and (is_instance(value, dict) or type(value) in (list, tuple)):
        for item in list(dict.values(value)) if is_instance(value, dict) else value:
            yield from _items_in(item, depth + 1)


def _largest_tensor_sizes(saved: Any) -> list[int]:
    torch = sys.modules["torch"]
    items = itertools.islice(_items_in(saved), _MAX_ITEMS)
    return sorted({item.numel() for item in items if type(item) in (torch.Tensor, torch.nn.Parameter)})[-_MAX_SIZES:]


def _before_save(*args: Any, **kwargs: Any) -> None:
    saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
    target: Any = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
    is_file = type(target) in (io.BufferedWriter, io.BufferedRandom, io.FileIO)
    if path := path_text(target.name if is_file else path_text(target) or attribute(target, "name")):
        _record_save(path, _largest_tensor_sizes(saved))


def _on_file_open(name: Any, flags: int) -> None:
    path = path_text(name)
    if path and not flags & (os.O_WRONLY | os.O_TRUNC):
        _state.latest_reads.append((path, time.time()))
    elif path and flags & os.O_TRUNC and path.endswith(_CHECKPOINT_SUFFIXES):
        _record_save(path, [])


def _time_of_last_read(path: str) -> float | None:
    for other_path, opened_at in reversed(list(_state.latest_reads)):
        with contextlib.suppress(OSError, ValueError):
            if os.path.samefile(path, other_path):
                return opened_at
    return None


def _record_save(path: str, sizes: list[int]) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        return
    event = FileSaved(os.path.realpath(path), training_events.state.steps, stack_frames.user_frame(), sizes=sizes)
    event.collectives = process_groups.collectives_in_default_group()
    event.read_at = _time_of_last_read(path)
    _state.saves += 1
    if _state.saves <= _MAX_LOGGED_SAVES:
        log_measurement(event)
    else:
        _state.latest_saves.append(with_pid_and_time(event))
        publish("saves.latest", list(_state.latest_saves))


def install() -> None:
    process_failures.on_file_open.add(_on_file_open)
    patch_table.SAVE.observe(before=_before_save)
    patch_table.SAFETENSORS_SAVE.observe(before=_before_save)
