"""Which global generators of random numbers a rank's first steps draw from. Reading a state draws nothing."""

from __future__ import annotations

import inspect
import sys
import zlib
from typing import Any

from ... import device_reads, process_failures, stack_frames
from ...event_log import count_marks, mark, measure
from ...library_frames import is_library_file
from ...patching import observe, when_imported
from ...protocol import Frame, RngStates, WorkerUsedRng
from ...topics import Topic
from ..training import object_origins
from ..training import checked_steps
from ..training.trained_models import Model
from . import dataloader_epochs

TOPIC = Topic.RNG_STATE
_MAX_STEPS = 12
_MAX_WORKERS = 64
_seeded_at: Frame | None = None


def _checksum(state: Any) -> int:
    return zlib.crc32(bytes(state.tolist()))


def _states() -> dict[tuple[str, int], int]:
    """By the generator's name and its device."""
    generators = {("torch", 0): sys.modules["torch"].default_generator}
    for module in device_reads.in_use():
        generators.update(
            {(module.__name__, at): one for at, one in enumerate(getattr(module, "default_generators", ()))}
        )
    states = {name: _checksum(one.get_state()) for name, one in generators.items()}
    if "numpy.random" in sys.modules:
        state = sys.modules["numpy.random"].get_state(legacy=False)["state"]
        parts = [part.tolist() if hasattr(part, "tolist") else part for part in state.values()]
        states["numpy.random", 0] = zlib.crc32(repr(parts).encode())
    if "random" in sys.modules:
        states["random", 0] = hash(sys.modules["random"].getstate()[1]) % 2**32
    return states


def _sample(model: Model, _: Any) -> None:
    if model.steps > _MAX_STEPS:
        return
    notes, states = object_origins.notes_on(model), _states()
    before, passes = notes.get("generators", ({}, -1))
    notes["generators"] = states, dataloader_epochs.counts.started
    if (
        passes == dataloader_epochs.counts.started
    ):  # a new pass over a loader draws its seed, whatever the training does
        drawn = {key[0]: state for key, state in states.items() if before.get(key, state) != state}
        measure(RngStates(model.identity, model.steps, drawn, _seeded_at, stack_frames.user_position()))


def _seeded(*_: Any, **__: Any) -> None:
    global _seeded_at
    _seeded_at = stack_frames.user_position()


def _restored(*_: Any, **__: Any) -> None:
    if not is_library_file(sys._getframe(2).f_code.co_filename):  # activation checkpointing does it in every step
        _seeded()


def _worker_ended() -> None:
    torch = sys.modules["torch"]
    process, seed = sys.modules["multiprocessing"].current_process(), torch.initial_seed()
    given = dict(zip(inspect.signature(process._target).parameters, process._args))
    has_drawn = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
    if given.get("worker_id") == 0 and has_drawn and count_marks("drew") < _MAX_WORKERS:
        mark("drew")
        measure(WorkerUsedRng(process._parent_pid, int(given.get("base_seed", given.get("seed", 0))), seed))


def _watch(module: Any) -> None:
    observe(module, "manual_seed", after=_seeded)
    observe(module, "set_rng_state", after=_restored)


def install() -> None:
    when_imported("torch.random", _watch)
    process_failures.worker_end_observers.append(_worker_ended)
    checked_steps.sample_observers.append(_sample)
