"""What goes into a wrapper's first forwards, which shows the samples where no DataLoader does."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from ... import stack_frames
from ...event_log import measure
from ...protocol import Frame, ModelInputs
from ...topics import Topic
from ..training import ddp_forward
from ..training import deferred_reads
from ..training import checked_steps
from ..training.trained_models import Model
from . import dataloader_epochs
from .sample_hashing import Rows, volume_of

TOPIC = Topic.MODEL_INPUTS
_MAX_ROWS = 4096
_MAX_MODELS = 4


class _Taken:
    def __init__(self) -> None:
        self.by_step: dict[int, list[Rows]] = defaultdict(list)
        self.room, self.volume = _MAX_ROWS, 0
        self.position: Frame | None = stack_frames.user_position()


_taken: dict[Model, _Taken] = {}
_volumes: dict[dataloader_epochs.Pass, int] = defaultdict(int)


def _forward(model: Model, arguments: Any) -> None:
    if model.steps >= ddp_forward.STEPS_WITH_INPUTS or (model not in _taken and len(_taken) >= _MAX_MODELS):
        return
    taken = _taken.get(model) or _taken.setdefault(model, _Taken())
    if model.steps < checked_steps.EARLY:
        taken.volume += volume_of(arguments)
    if taken.room > 0:
        rows = Rows(arguments)
        taken.by_step[model.steps].append(rows)
        taken.room -= max(1, rows.count)


def _gave(source: dataloader_epochs.Pass, batch: Any) -> None:
    _volumes[source] += volume_of(batch)


def _write(event: ModelInputs, by_step: list[list[Rows]], answers: list[list[int]]) -> None:
    values = iter(answers)
    # One batch may go through the model several times in a step.
    forwarded = [dict.fromkeys(tuple(rows.fingerprints(values)) for rows in step) for step in by_step]
    event.steps = [[fingerprint for batch in step for fingerprint in batch] for step in forwarded]
    measure(event)


def _sample(model: Model, _: Any) -> None:
    taken = _taken.get(model)
    loaded = sum(volume for source, volume in _volumes.items() if source.number is not None)
    if model.steps >= checked_steps.EARLY and _gave in dataloader_epochs.batch_observers:
        dataloader_epochs.batch_observers.remove(_gave)
        _volumes.clear()
    if taken and taken.by_step:
        by_step = list(taken.by_step.values())
        taken.by_step.clear()
        event = ModelInputs(model.identity, [], taken.position, taken.volume / loaded if loaded else None)
        columns = [column for step in by_step for rows in step for column in rows.columns]
        deferred_reads.request((__name__, model), columns, functools.partial(_write, event, by_step))


def install() -> None:
    ddp_forward.input_observers.append(_forward)
    dataloader_epochs.batch_observers.append(_gave)
    checked_steps.sample_observers.append(_sample)
