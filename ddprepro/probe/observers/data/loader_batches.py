"""The samples of a rank's first training passes: their fingerprints and their indices."""

from __future__ import annotations

import functools
import weakref
from itertools import islice
from typing import Any

from ... import device_reads
from ...event_log import measure
from ...protocol import Batches
from ...topics import Topic
from ..training import deferred_reads
from ..training import checked_steps
from . import dataloader_epochs, dataset_identity, sampler_indices
from .sample_hashing import Rows

TOPIC = Topic.BATCHES
_MAX_SAMPLES = 4096  # of the first pass
_MAX_LATER_SAMPLES = 1024
_SMALLEST_BATCH = 16  # a smaller one counts as this, since the cost is for each batch
_BATCHES_ON_CREDIT = 64  # of a pass that has not trained yet


class _Taken:
    def __init__(self, source: dataloader_epochs.Pass, iterator: Any) -> None:
        self.queue = sampler_indices.queue_of(iterator)
        self.has_indices = not source.iterable and getattr(iterator, "_in_order", True)
        self.batches: list[tuple[Rows, list[int]]] = []
        self.room = _MAX_LATER_SAMPLES if dataloader_epochs.counts.trained else _MAX_SAMPLES
        self.is_scrambled = self.is_cut = False
        self._subsets = dataset_identity.subsets_of(iterator._dataset)
        self._source, self._root = source, dataset_identity.root_of(iterator._dataset)

    @functools.cached_property
    def _contents(self) -> dataset_identity.Contents | None:
        return dataset_identity.Contents(self._root, self._source.dataset.size) if self._source.dataset else None

    def entries(self, batches: list[list[int]]) -> list[list[int]]:
        if not batches or not all(batches) or not self._contents:
            return []
        names = iter(self._contents.entries([index for batch in batches for index in batch]))
        return [list(islice(names, len(batch))) for batch in batches]

    def in_the_root(self, numbers: list[int]) -> list[int]:
        for subset in self._subsets:
            numbers = [int(subset.indices[number]) for number in numbers]
        return numbers


_taken: dict[dataloader_epochs.Pass, _Taken] = {}


def _let_go(source: dataloader_epochs.Pass) -> None:
    """The program has dropped the pass, and perhaps its dataset."""
    if source.number is None:
        _taken.pop(source, None)
    elif source in _taken:
        _taken[source].is_cut = True


def _started(source: dataloader_epochs.Pass, iterator: Any) -> None:
    if source.is_batched and dataloader_epochs.counts.trained < dataloader_epochs.PASSES_WITH_SAMPLES:
        _taken[source] = _Taken(source, iterator)
        weakref.finalize(iterator, _let_go, source).atexit = False


def _gave(source: dataloader_epochs.Pass, batch: Any) -> None:
    taken = _taken.get(source)
    if not taken or taken.is_cut:
        return
    is_doubtful = source.number is None and source.batches > _BATCHES_ON_CREDIT
    if taken.room <= 0 or is_doubtful or device_reads.is_capturing():
        taken.is_cut = True
        return
    rows = Rows(batch)
    numbers = sampler_indices.as_numbers(taken.queue.popleft()) if taken.has_indices and taken.queue else []
    taken.is_scrambled |= sorted(numbers) not in (numbers, numbers[::-1])
    taken.batches.append((rows, taken.in_the_root(numbers)))
    taken.room -= max(_SMALLEST_BATCH, rows.count, len(numbers))


def _write(event: Batches, batches: list[Rows], answers: list[list[int]]) -> None:
    values = iter(answers)
    event.fingerprints = [rows.fingerprints(values) for rows in batches]
    measure(event)


def _request(*_: Any) -> None:
    for source, taken in list(_taken.items()):
        is_last = source.exhausted and not taken.is_cut
        if source.number is not None and (taken.batches or is_last):
            event = Batches(source.number, [], [numbers for _, numbers in taken.batches], taken.is_scrambled, is_last)
            event.entries = taken.entries(event.indices)
            batches, taken.batches = [rows for rows, _ in taken.batches], []
            columns = [column for rows in batches for column in rows.columns]
            deferred_reads.request((__name__, id(event)), columns, functools.partial(_write, event, batches))
        if source.exhausted or (taken.is_cut and source.number is not None):
            _taken.pop(source, None)
    if (
        not _taken
        and dataloader_epochs.counts.trained >= dataloader_epochs.PASSES_WITH_SAMPLES
        and _gave in dataloader_epochs.batch_observers
    ):
        dataloader_epochs.batch_observers.remove(_gave)
        sampler_indices.stop()


def _ran_out(source: dataloader_epochs.Pass) -> None:
    if source in _taken:
        _request()
        if not device_reads.in_use():  # nothing to wait for
            deferred_reads.deliver()


def install() -> None:
    dataloader_epochs.start_observers.append(_started)
    dataloader_epochs.batch_observers.append(_gave)
    dataloader_epochs.end_observers.append(_ran_out)
    checked_steps.sample_observers.append(_request)
