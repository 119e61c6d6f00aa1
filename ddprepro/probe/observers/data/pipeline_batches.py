"""Records the batches from which a pipeline's first stage takes its inputs, and its last stage the target."""

from __future__ import annotations

from itertools import islice
from typing import Any, NamedTuple

from ... import device_reads, stack_frames
from ...event_log import log_measurement
from ...probe_state import probe_state
from ...protocol import Frame, PipelineBatch
from ..training import checked_steps, meshes, pipeline_stages
from . import dataloader_epochs
from .sample_hashing import BatchExcerpt, batch_parts, request_fingerprints

_MAX_COLUMNS = 16


class _Batch(NamedTuple):
    """An excerpt of each tensor in a batch, with the facts that PipelineBatch has about it."""

    columns: list[BatchExcerpt]
    shapes: list[str]
    dataset: int = 0
    loader_at: Frame | None = None


class _State:
    calls = 0  # of a schedule's `step`
    loaded: _Batch | None = None  # the latest batch from a DataLoader, if the next call is to be recorded


_state = probe_state.section(_State)


def _excerpt(batch: Any) -> _Batch:
    parts = list(islice(batch_parts(batch), _MAX_COLUMNS))
    shapes = [f"{part.dtype}{list(part.shape[:1])}{part.dim()}" if hasattr(part, "dtype") else "str" for part in parts]
    return _Batch(list(map(BatchExcerpt, parts)), shapes)


def on_transfer() -> None:
    """Forget the batch, because the rank may have received other data in its place."""
    _state.loaded = None


def _on_batch(epoch: dataloader_epochs.LoaderEpoch, batch: Any) -> None:
    if checked_steps.is_scheduled(_state.calls + 1) and not device_reads.is_capturing():
        loader_at = (epoch.sampler and epoch.sampler.made_at) or epoch.created_at
        _state.loaded = _excerpt(batch)._replace(
            dataset=epoch.dataset.contents if epoch.dataset else 0, loader_at=loader_at
        )


def _before_schedule_step(stages: list[Any], inputs: Any, target: Any) -> None:
    _state.calls += 1
    batch, _state.loaded = _state.loaded, None
    is_first, is_last = any(stage.is_first for stage in stages), any(stage.is_last for stage in stages)
    if is_first == is_last or not checked_steps.is_scheduled(_state.calls) or device_reads.is_capturing():
        return
    passed, unused = (_excerpt(target), _excerpt(inputs)) if is_last else (_excerpt(inputs), _excerpt(target))
    if not batch and unused.columns:  # The program gives the whole batch to every stage.
        batch = _excerpt((inputs, target))
    if not (batch and passed.columns):
        return
    group, position = list(meshes.ranks_of_group(stages[0].group)), stack_frames.user_frame()
    event = PipelineBatch(_state.calls, group, is_last, [], batch.shapes, [], batch.dataset, batch.loader_at, position)

    def receive(fingerprints: list[int]) -> None:
        event.columns, event.passed = fingerprints[: len(event.shapes)], fingerprints[len(event.shapes) :]
        log_measurement(event)

    request_fingerprints((__name__, _state.calls), [*batch.columns, *passed.columns], receive)


def install() -> None:
    pipeline_stages.on_stage_created.add(lambda: dataloader_epochs.on_batch.add(_on_batch))
    pipeline_stages.before_schedule_step.add(_before_schedule_step)
