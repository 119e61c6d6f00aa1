"""Records fingerprints of the inputs of a model's first forward passes, for jobs that use no DataLoader."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import Any

from ... import device_reads, stack_frames
from ...event_log import log_measurement
from ...probe_state import probe_state
from ...protocol import ModelInputs
from ..training import checked_steps, ddp_forward, deferred_reads
from ..training.trained_models import TrainedModel
from . import dataloader_epochs
from .sample_hashing import BatchExcerpt, largest_numel

_MAX_ROWS = 4096
_MAX_MODELS = 4


class _Inputs:
    """The inputs of one model that have not been logged yet."""

    def __init__(self) -> None:
        self.by_step: dict[int, list[BatchExcerpt]] = defaultdict(list)
        self.rows_left = _MAX_ROWS
        self.numel = 0
        self.position = stack_frames.user_frame()


_inputs: dict[TrainedModel, _Inputs] = probe_state.container(dict)
_numel_by_epoch: Counter[dataloader_epochs.LoaderEpoch] = probe_state.container(Counter)


def _on_inputs(model: TrainedModel, arguments: Any) -> None:
    if model.steps >= ddp_forward.STEPS_WITH_INPUTS or (model not in _inputs and len(_inputs) >= _MAX_MODELS):
        return
    inputs = _inputs.get(model) or _inputs.setdefault(model, _Inputs())
    if model.steps < checked_steps.EARLY_STEPS:
        inputs.numel += largest_numel(arguments)
    if inputs.rows_left > 0 and device_reads.may_keep_new_tensors():  # Checkpointing repeats a forward pass.
        excerpt = BatchExcerpt(arguments)
        inputs.by_step[model.steps].append(excerpt)
        inputs.rows_left -= max(1, excerpt.count)


def _on_batch(epoch: dataloader_epochs.LoaderEpoch, batch: Any) -> None:
    _numel_by_epoch[epoch] += largest_numel(batch)


def _log_inputs(event: ModelInputs, by_step: list[list[BatchExcerpt]], values: list[list[int]]) -> None:
    remaining = iter(values)
    # One batch may go through the model several times in a step, and then counts once.
    distinct = [dict.fromkeys(tuple(excerpt.fingerprints(remaining)) for excerpt in step) for step in by_step]
    event.steps = [[fingerprint for batch in step for fingerprint in batch] for step in distinct]
    log_measurement(event)


def _after_checked_step(model: TrainedModel, _: Any) -> None:
    inputs = _inputs.get(model)
    loaded = sum(numel for epoch, numel in _numel_by_epoch.items() if epoch.number is not None)
    if model.steps >= checked_steps.EARLY_STEPS:
        dataloader_epochs.on_batch.remove(_on_batch)
        _numel_by_epoch.clear()
    if inputs and inputs.by_step:
        by_step = list(inputs.by_step.values())
        inputs.by_step.clear()
        event = ModelInputs(model.model_id, [], inputs.position, inputs.numel / loaded if loaded else None)
        columns = [column for step in by_step for excerpt in step for column in excerpt.columns]
        deferred_reads.request((__name__, model), columns, functools.partial(_log_inputs, event, by_step))


def install() -> None:
    ddp_forward.on_inputs.add(_on_inputs)
    dataloader_epochs.on_batch.add(_on_batch)
    checked_steps.after_checked_step.add(_after_checked_step)
