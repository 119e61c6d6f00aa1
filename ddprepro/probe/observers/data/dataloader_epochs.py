"""Tracks a rank's epochs over its DataLoaders. An epoch is a training epoch if an optimizer step follows a batch."""

from __future__ import annotations

import sys
import weakref
from collections import Counter, deque
from typing import Any, Callable

from ... import patch_table, stack_frames
from ...callbacks import Callbacks, call_safely, uses_no_tensor
from ...event_log import log_measurement
from ...protocol import DatasetInfo, Frame, SamplerInfo, TrainingEpoch
from ...safe_introspection import attribute, attributes, identity, is_instance, is_integer
from ..training import checked_steps, object_origins, trained_models
from . import dataset_identity

EPOCHS_WITH_SAMPLES = 3
_MAX_EPOCHS_PER_LOOP = 20
_MAX_SAMPLER_NESTING = 4


class _State:
    """A forked rank inherits this state, because it may go on with an iterator that its parent created."""

    def __init__(self) -> None:
        self.epochs_started = self.training_epochs = self.datasets_seen = 0
        # The key is an id, because a dataset may be a tensor, whose == gives no truth value.
        self.dataset_numbers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self.epochs: dict[int, LoaderEpoch] = {}  # by the identity of a live iterator
        self.used_in_step: deque[LoaderEpoch] = deque(maxlen=4)  # the epochs that gave a batch since the last step
        self.used_in_previous_step: list[LoaderEpoch] = []
        self.logged_epochs: Counter[tuple[int, Frame | None]] = Counter()  # by model and loop


state = _State()
_set_epoch_at: object_origins.ObjectMap[Frame | None] = object_origins.ObjectMap()
on_epoch_start: Callbacks[Callable[[LoaderEpoch, Any], None]] = Callbacks()  # given the iterator too
on_batch: Callbacks[Callable[[LoaderEpoch, Any], None]] = Callbacks()
on_epoch_end: Callbacks[Callable[[LoaderEpoch], None]] = Callbacks()


def _dataset_number(sampler: Any) -> int:
    """Return a number for the sampler's dataset, because a job may create a new sampler for it in each epoch."""
    try:
        reference = weakref.ref(attribute(sampler, "dataset"))
    except TypeError:  # The dataset is a plain list.
        reference = weakref.ref(sampler)
    key = id(reference())
    if key not in state.dataset_numbers or state.dataset_numbers[key][0]() is None:
        state.dataset_numbers[key] = reference, state.datasets_seen
        state.datasets_seen += 1
    return state.dataset_numbers[key][1]


def _describe_sampler(sampler: Any) -> SamplerInfo | None:
    """Return None if a subclass computes one of the attributes, because reading it would run the user's code."""
    names = ("num_replicas", "rank", "shuffle", "epoch", "seed")
    values = [attribute(sampler, name, 0 if name == "seed" else None) for name in names]
    if not all(type(value) is bool or is_integer(value) for value in values):
        return None
    replicas, rank, shuffle, epoch, seed = map(int, values)
    lines = object_origins.created_at.get(sampler), _set_epoch_at.get(sampler)
    return SamplerInfo(_dataset_number(sampler), replicas, bool(shuffle), epoch + seed, seed, *lines, rank)


def _is_distributed_sampler(value: Any) -> bool:
    """Return False for a subclass with its own `__iter__`, whose attributes may mean something else."""
    return getattr(type(value), "__iter__", None) is sys.modules["torch.utils.data"].DistributedSampler.__iter__


def _find_inner_sampler(samplers: list[Any]) -> Any | None:
    """Return a DistributedSampler that one of these samplers wraps."""
    for _ in range(_MAX_SAMPLER_NESTING):
        members = [member for sampler in samplers for member in attributes(sampler).items()]
        samplers = [value for name, value in members if "sampler" in f"{name} {type(value).__name__}".lower()]
        for sampler in filter(_is_distributed_sampler, samplers):
            return sampler
    return None


def _shuffles_by_epoch(sampler: Any) -> bool:
    default = not hasattr(type(sampler), "shuffle")
    return hasattr(type(sampler), "set_epoch") and attribute(sampler, "shuffle", default) is True


class LoaderEpoch:
    """One iteration over a DataLoader. The fields of TrainingEpoch in protocol.py explain most attributes."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        data = sys.modules["torch.utils.data"]
        self.batches = 0
        self.exhausted = self.has_reached_backward = False
        self.number: int | None = None  # among the training epochs, once it is known to be one
        sampler, batch_sampler = attribute(loader, "sampler"), attribute(loader, "batch_sampler")
        self.is_batched = batch_sampler is not None
        self.position, self.created_at = stack_frames.user_frame(), object_origins.created_at.get(loader)
        self.workers = iterator._num_workers
        self.worker_seed = int(iterator._base_seed) if self.workers else None
        self.iterable = is_instance(iterator._dataset, data.IterableDataset)
        self.size: int | None = None
        self.dataset: DatasetInfo | None = None
        self._records_samples = not self.iterable and state.training_epochs < EPOCHS_WITH_SAMPLES
        samplers: list[Any] = [sampler, attribute(batch_sampler, "sampler")]
        unsplit = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
        self.is_unsplit = type(samplers[1]) in unsplit and type(batch_sampler) is data.BatchSampler
        self.replaces = any(type(entry) in unsplit and getattr(entry, "replacement", False) for entry in samplers)
        self.has_epochs = any(map(_shuffles_by_epoch, [*samplers, batch_sampler]))
        distributed = list(filter(_is_distributed_sampler, samplers))
        self.sampler = _describe_sampler(distributed[-1]) if distributed else None
        inner = _find_inner_sampler([sampler, batch_sampler]) if self._records_samples and not self.sampler else None
        self.inner_sampler = None if inner is None else _describe_sampler(inner)

    def describe_dataset(self, dataset: Any) -> None:
        """Call this after the first batch, because a sampler may not ask for the dataset's length before it."""
        self.size = None if self.iterable else dataset_identity.dataset_size(dataset)
        self.dataset = dataset_identity.describe_dataset(dataset) if self._records_samples else None

    def as_event(self, model: trained_models.TrainedModel) -> TrainingEpoch:
        event = TrainingEpoch(model.model_id, self.iterable, self.workers, self.size, self.sampler, self.position)
        event.is_unsplit, event.replaces, event.has_epochs = self.is_unsplit, self.replaces, self.has_epochs
        event.number, event.built_at, event.dataset = self.number or 0, self.created_at, self.dataset
        event.inner_sampler, event.worker_seed = self.inner_sampler, self.worker_seed
        return event


def _after_loader_iter(iterator: Any, loader: Any) -> None:
    state.epochs_started += 1
    if is_instance(iterator, sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter):
        if identity(iterator) not in state.epochs:  # With persistent workers, the iterator is used again.
            weakref.finalize(iterator, state.epochs.pop, identity(iterator), None).atexit = False
        state.epochs[identity(iterator)] = LoaderEpoch(loader, iterator)
        on_epoch_start.notify(state.epochs[identity(iterator)], iterator)


@uses_no_tensor
def _after_next(batch: Any, iterator: Any) -> None:
    epoch = state.epochs.get(identity(iterator))
    if epoch:
        if epoch not in state.used_in_step:
            state.used_in_step.append(epoch)
        if epoch.number is None:
            checked_steps.after_every_step.add(_find_training_epoch)
        epoch.batches += 1
        if epoch.batches == 1:
            call_safely(epoch.describe_dataset, iterator._dataset)
        on_batch.notify_safely(epoch, batch)


def _on_next_failed(_: BaseException, iterator: Any) -> None:
    if epoch := state.epochs.get(identity(iterator)):
        epoch.exhausted = True
        on_epoch_end.notify(epoch)


def _main_epoch(epochs: list[LoaderEpoch]) -> LoaderEpoch | None:
    """Choose the epoch with the training data, among those that gave a batch in this step.

    Another may be validation data, or a small set that every rank replays. Only a second step tells them apart.
    """
    if len(epochs) == 1:
        return epochs[0]
    in_both_steps = [epoch for epoch in epochs if epoch in state.used_in_previous_step]
    if any(epoch.number is not None for epoch in in_both_steps):
        return None
    return max(in_both_steps, key=lambda epoch: (epoch.sampler is not None, epoch.size or sys.maxsize), default=None)


def _find_training_epoch(model: trained_models.TrainedModel, _: Any) -> None:
    if not state.used_in_step:
        return
    if model.unwrapped and trained_models.wrapped_models:
        # The samples go through the wrapper even if no optimizer trains its parameters, as in prompt tuning.
        wrapped = list(trained_models.wrapped_models.values())
        if any(each.steps for each in wrapped) or wrapped[0].steps_at_last_forward < 0:
            return
        model = wrapped[0]
    if all(epoch.number is not None for epoch in state.used_in_step):  # Nothing is left to do until a new epoch starts.
        checked_steps.after_every_step.remove(_find_training_epoch)
    running = [epoch for epoch in state.used_in_step if not epoch.exhausted]
    state.used_in_step.clear()
    epoch = _main_epoch(running)
    state.used_in_previous_step = running
    if epoch and epoch.number is None:
        epoch.number = state.training_epochs
        state.training_epochs += 1
        loop = model.model_id.number, epoch.position
        state.logged_epochs[loop] += 1
        if state.logged_epochs[loop] <= _MAX_EPOCHS_PER_LOOP:
            log_measurement(epoch.as_event(model))


def _after_set_epoch(_: None, sampler: Any, *__: Any, **___: Any) -> None:
    _set_epoch_at.set(sampler, stack_frames.user_frame())


def install() -> None:
    patch_table.LOADER_ITER.observe(after=_after_loader_iter)
    patch_table.LOADER_NEXT.observe(after=_after_next, failed=_on_next_failed)
    patch_table.SAMPLER_SET_EPOCH.observe(after=_after_set_epoch)
    for patch in (patch_table.LOADER_INIT, patch_table.SAMPLER_INIT, patch_table.SUBSET_INIT):
        patch.observe(after=object_origins.record_creation)
