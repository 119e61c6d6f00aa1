"""Records which global random number generators a rank's first steps use. Reading a state does not change it."""

from __future__ import annotations

import inspect
import sys
import zlib
from typing import Any

from ... import device_reads, process_failures, stack_frames
from ...event_log import count_markers, create_marker, log_measurement
from ...protocol import RngStates, WorkerUsedRng
from ..training import checked_steps, module_origins, object_origins
from ..training.trained_models import TrainedModel
from . import dataloader_epochs

_MAX_STEPS = 12
_MAX_WORKERS = 64
# For each model, the states at its previous step and the number of epochs that had started by then.
_previous: object_origins.ObjectMap[tuple[dict[tuple[str, int], int], int]] = object_origins.ObjectMap()


def _state_checksums() -> dict[tuple[str, int], int]:
    """Return a checksum of each generator's state, by the generator's name and its device index."""
    generators = {("torch", 0): sys.modules["torch"].default_generator}
    for name, module in device_reads.accelerators_in_use().items():
        for index, generator in enumerate(getattr(module, "default_generators", ())):
            generators[name, index] = generator
    states = {key: zlib.crc32(bytes(generator.get_state().tolist())) for key, generator in generators.items()}
    if "numpy.random" in sys.modules:
        state = sys.modules["numpy.random"].get_state(legacy=False)["state"]
        parts = [part.tolist() if hasattr(part, "tolist") else part for part in state.values()]
        states["numpy.random", 0] = zlib.crc32(repr(parts).encode())
    if "random" in sys.modules:
        states["random", 0] = hash(sys.modules["random"].getstate()[1]) % 2**32
    return states


def _after_checked_step(model: TrainedModel, _: Any) -> None:
    if model.steps > _MAX_STEPS:
        return
    states, epochs = _state_checksums(), dataloader_epochs.state.epochs_started
    previous_states, previous_epochs = _previous.replace(model, (states, epochs)) or ({}, -1)
    if epochs == previous_epochs:  # A new epoch draws a seed for the DataLoader, whatever the training does.
        changed = {key[0]: state for key, state in states.items() if previous_states.get(key, state) != state}
        log_measurement(
            RngStates(model.model_id, model.steps, changed, module_origins.seeded_at, stack_frames.user_frame())
        )


def _on_loader_worker_end() -> None:
    torch = sys.modules["torch"]
    process, seed = sys.modules["multiprocessing"].current_process(), torch.initial_seed()
    arguments = dict(zip(inspect.signature(process._target).parameters, process._args))
    has_used_rng = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
    if arguments.get("worker_id") == 0 and has_used_rng and count_markers("used_rng") < _MAX_WORKERS:
        create_marker("used_rng")
        given_seed = int(arguments.get("base_seed", arguments.get("seed", 0)))
        log_measurement(WorkerUsedRng(process._parent_pid, given_seed, seed))


def install() -> None:
    process_failures.on_loader_worker_end.add(_on_loader_worker_end)
    checked_steps.after_checked_step.add(_after_checked_step)
