"""The files that a process saves tensors to."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
import time
from collections import deque
from typing import Any, Iterator

from ... import process_failures, safe_introspection, stack_frames, training_events
from ...event_log import measure, publish, stamped
from ...patching import observe, when_imported
from ...protocol import FileSaved
from ...topics import Topic
from ..collectives import process_groups

TOPIC = Topic.CHECKPOINT_WRITES
_MAX_LOGGED = 64
_MAX_ITEMS = 10_000  # of a saved object
_MAX_SIZES = 16
_DEEPEST_NESTING = 4
_OF_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".pickle", ".npy", ".npz")
_count = itertools.count()
_latest: deque[object] = deque(maxlen=8)
_reads: deque[tuple[str, float]] = deque(maxlen=32)  # the paths that were last opened for reading, with the time


def _items_in(value: Any, depth: int = 0) -> Iterator[Any]:
    yield value
    if safe_introspection.is_a(value, sys.modules["torch"].nn.Module):
        yield from safe_introspection.named_parameters(value).values()
    elif depth < _DEEPEST_NESTING and (safe_introspection.is_a(value, dict) or type(value) in (list, tuple)):
        for item in list(dict.values(value)) if safe_introspection.is_a(value, dict) else value:
            yield from _items_in(item, depth + 1)


def _tensor_sizes(saved: Any) -> list[int]:
    torch = sys.modules["torch"]
    items = itertools.islice(_items_in(saved), _MAX_ITEMS)
    return sorted({item.numel() for item in items if type(item) in (torch.Tensor, torch.nn.Parameter)})[-_MAX_SIZES:]


def _saving(*args: Any, **kwargs: Any) -> None:
    saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
    target: Any = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
    is_file = type(target) in (io.BufferedWriter, io.BufferedRandom, io.FileIO)
    path = safe_introspection.path_text(
        target.name if is_file else safe_introspection.path_text(target) or safe_introspection.attribute(target, "name")
    )
    if path:
        _note(path, _tensor_sizes(saved))


def _opening(name: Any, flags: int) -> None:
    path = safe_introspection.path_text(name)
    if path and not flags & (os.O_WRONLY | os.O_TRUNC):
        _reads.append((path, time.time()))
    elif path and flags & os.O_TRUNC and path.endswith(_OF_CHECKPOINTS):
        _note(path, [])


def _last_read(path: str) -> float | None:
    for other, at in reversed(list(_reads)):
        with contextlib.suppress(OSError, ValueError):
            if os.path.samefile(path, other):
                return at
    return None


def _note(path: str, sizes: list[int]) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        return
    saved = FileSaved(os.path.realpath(path), training_events.steps_taken(), stack_frames.user_position(), sizes=sizes)
    saved.collectives, saved.read_at = process_groups.calls_in_default_group(), _last_read(path)
    if next(_count) < _MAX_LOGGED:
        measure(saved)
    else:
        _latest.append(stamped(saved))
        publish("saves.latest", list(_latest))


def install() -> None:
    process_failures.open_observers.append(_opening)
    when_imported("torch.serialization", lambda m: observe(m, "save", before=_saving))
    when_imported("safetensors.torch", lambda m: observe(m, "save_file", before=_saving))
