"""Records the fingerprints and the indices of the samples in a rank's first training epochs."""

from __future__ import annotations

import functools
import weakref
from itertools import islice
from typing import Any

from ... import device_reads, patch_table
from ...event_log import log_measurement
from ...protocol import Batches
from ..training import checked_steps, deferred_reads
from . import dataloader_epochs, dataset_identity, sampler_indices
from .dataloader_epochs import EPOCHS_WITH_SAMPLES, LoaderEpoch
from .sample_hashing import BatchExcerpt

_MAX_SAMPLES_OF_FIRST_EPOCH = 4096
_MAX_SAMPLES_OF_LATER_EPOCH = 1024
_MIN_BATCH_SIZE = 16  # A smaller batch counts as this many samples, because the cost is for each batch.
_MAX_BATCHES_WITHOUT_STEP = 64


class _EpochSamples:
    """The batches of one epoch that have not been logged yet."""

    def __init__(self, epoch: LoaderEpoch, iterator: Any) -> None:
        self.queue = sampler_indices.queue_of(iterator)
        self.has_indices = not epoch.iterable and getattr(iterator, "_in_order", True)
        self.batches: list[tuple[BatchExcerpt, list[int]]] = []
        is_first = not dataloader_epochs.state.training_epochs
        self.samples_left = _MAX_SAMPLES_OF_FIRST_EPOCH if is_first else _MAX_SAMPLES_OF_LATER_EPOCH
        self.is_shuffled = self.is_truncated = False
        self._subsets = dataset_identity.subsets_of(iterator._dataset)
        self._epoch, self._root = epoch, dataset_identity.root_dataset(iterator._dataset)

    @functools.cached_property
    def _contents(self) -> dataset_identity.DatasetContents | None:
        return dataset_identity.DatasetContents(self._root, self._epoch.dataset.size) if self._epoch.dataset else None

    def entry_checksums(self, batches: list[list[int]]) -> list[list[int]]:
        if not batches or not all(batches) or not self._contents:
            return []
        checksums = iter(self._contents.entries([index for batch in batches for index in batch]))
        return [list(islice(checksums, len(batch))) for batch in batches]

    def to_root_indices(self, indices: list[int]) -> list[int]:
        for subset in self._subsets:
            indices = [int(subset.indices[index]) for index in indices]
        return indices


_samples: dict[LoaderEpoch, _EpochSamples] = {}  # A forked rank inherits these, as it does the epochs.


def _on_iterator_freed(epoch: LoaderEpoch) -> None:
    """Stop recording the epoch, so that the probe does not keep its dataset alive."""
    if epoch.number is None:
        _samples.pop(epoch, None)
    elif epoch in _samples:
        _samples[epoch].is_truncated = True


def _on_epoch_start(epoch: LoaderEpoch, iterator: Any) -> None:
    if epoch.is_batched and dataloader_epochs.state.training_epochs < EPOCHS_WITH_SAMPLES:
        _samples[epoch] = _EpochSamples(epoch, iterator)
        weakref.finalize(iterator, _on_iterator_freed, epoch).atexit = False


def _on_batch(epoch: LoaderEpoch, batch: Any) -> None:
    samples = _samples.get(epoch)
    if not samples or samples.is_truncated:
        return
    is_not_training = epoch.number is None and epoch.batches > _MAX_BATCHES_WITHOUT_STEP
    if samples.samples_left <= 0 or is_not_training or device_reads.is_capturing():
        samples.is_truncated = True
        return
    excerpt = BatchExcerpt(batch)
    indices = sampler_indices.as_integers(samples.queue.popleft()) if samples.has_indices and samples.queue else []
    samples.is_shuffled |= sorted(indices) not in (indices, indices[::-1])
    samples.batches.append((excerpt, samples.to_root_indices(indices)))
    samples.samples_left -= max(_MIN_BATCH_SIZE, excerpt.count, len(indices))


def _log_batches(event: Batches, excerpts: list[BatchExcerpt], values: list[list[int]]) -> None:
    remaining = iter(values)
    event.fingerprints = [excerpt.fingerprints(remaining) for excerpt in excerpts]
    log_measurement(event)


def _request_fingerprints(*_: Any) -> None:
    for epoch, samples in list(_samples.items()):
        is_last = epoch.exhausted and not samples.is_truncated
        if epoch.number is not None and (samples.batches or is_last):
            event = Batches(epoch.number, [], [indices for _, indices in samples.batches], samples.is_shuffled, is_last)
            event.entries = samples.entry_checksums(event.indices)
            excerpts = [excerpt for excerpt, _ in samples.batches]
            samples.batches = []
            columns = [column for excerpt in excerpts for column in excerpt.columns]
            deferred_reads.request((__name__, id(event)), columns, functools.partial(_log_batches, event, excerpts))
        if epoch.exhausted or (samples.is_truncated and epoch.number is not None):
            _samples.pop(epoch, None)
    if not _samples and dataloader_epochs.state.training_epochs >= EPOCHS_WITH_SAMPLES:
        dataloader_epochs.on_batch.remove(_on_batch)
        patch_table.LOADER_NEXT_INDEX.unwrap()


def _on_epoch_end(epoch: LoaderEpoch) -> None:
    if epoch in _samples:
        _request_fingerprints()
        if not device_reads.accelerators_in_use():  # On the CPU, a read does not make the host wait.
            deferred_reads.read_all()


def install() -> None:
    dataloader_epochs.on_epoch_start.add(_on_epoch_start)
    dataloader_epochs.on_batch.add(_on_batch)
    dataloader_epochs.on_epoch_end.add(_on_epoch_end)
    checked_steps.after_checked_step.add(_request_fingerprints)
