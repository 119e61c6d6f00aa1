"""This module tests whether a pipeline's first and last stage take their data from the same samples."""

from collections import defaultdict
from dataclasses import dataclass

from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import PipelineBatch


@dataclass(frozen=True)
class StageBatches:
    """The batches of a pipeline's first and last stage, in one call of the schedule."""

    ranks: tuple[int, int]
    first: PipelineBatch
    last: PipelineBatch
    is_same: bool


def _holds_both_inputs_and_target(first: PipelineBatch, last: PipelineBatch) -> bool:
    """Return False if the first stage may load only the inputs, and the last stage only the labels."""
    if first.shapes != last.shapes or (
        first.dataset and last.dataset and first.dataset != last.dataset and len(first.shapes) == 1
    ):
        return False
    is_same_dataset = bool(first.dataset) and first.dataset == last.dataset
    is_passed_whole = set(first.columns) <= set(first.passed) and set(last.columns) <= set(last.passed)
    return is_same_dataset or not is_passed_whole


def _varying_columns(batches: list[PipelineBatch]) -> set[int]:
    """Return the columns that change from batch to batch, unlike a placeholder or a constant mask."""
    columns = zip(*(batch.columns for batch in batches), strict=False)
    return {index for index, values in enumerate(columns) if len(set(values)) > 1}


def _compare(ranks: tuple[int, int], calls: list[tuple[PipelineBatch, PipelineBatch]]) -> list[StageBatches]:
    """Compare the columns that hold the target, if they can be recognized, because the inputs may be augmented."""
    varying = _varying_columns([first for first, _ in calls]) & _varying_columns([last for _, last in calls])
    results = []
    for first, last in calls:
        columns = [index for index in varying if last.columns[index] in last.passed] or list(varying)
        is_same = any(first.columns[index] == last.columns[index] for index in columns)
        if is_same or (columns and _holds_both_inputs_and_target(first, last)):
            results.append(StageBatches(ranks, first, last, is_same))
    return results


@cached_per_recording
def stage_batches(recording: Recording) -> list[StageBatches]:
    """Return the calls in which the two stages' batches can be compared, earliest first."""
    pipelines: dict[tuple[int, ...], dict[bool, tuple[int, dict[int, PipelineBatch]]]] = defaultdict(dict)
    for rank, logged in first_job_events(recording, PipelineBatch):
        batch = logged.event
        pipelines[tuple(batch.group)].setdefault(batch.is_last_stage, (rank, {}))[1][batch.call] = batch
    results = []
    for ends in pipelines.values():
        if len(ends) == 2:
            (first_rank, first), (last_rank, last) = ends[False], ends[True]
            results += _compare((first_rank, last_rank), [(first[call], last[call]) for call in first if call in last])
    return sorted(results, key=lambda result: (result.first.call, result.ranks))
