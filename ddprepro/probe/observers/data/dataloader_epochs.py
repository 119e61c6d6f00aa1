"""A rank's passes over its DataLoaders. A pass is training if a step follows its batch."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import Counter, deque
from typing import Any, Callable

from ... import safe_introspection, stack_frames
from ...event_log import measure
from ...patching import notify_all, observe, when_imported
from ...protocol import DatasetInfo, Frame, SamplerInfo, TrainingEpoch
from ...topics import Topic
from ..training import object_origins
from ..training import checked_steps
from ..training import trained_models
from . import dataset_identity

TOPIC = Topic.DATALOADER_EPOCHS
PASSES_WITH_SAMPLES = 3
_MAX_PASSES = 20  # of one loop; a long job has any number
_DEEPEST_WRAPPING = 4
_serials = itertools.count()
_sources: dict[int, tuple[Any, int]] = {}  # by id, since a dataset may be a tensor, whose == gives no truth value
_passes: dict[int, Pass] = {}  # by the id of a living iterator
_fetched: deque[Pass] = deque(maxlen=4)  # the sources of batches since the latest step
_fetched_before: list[Pass] = []
_logged_passes: Counter[tuple[int, Frame | None]] = Counter()  # by model and loop
start_observers: list[Callable[[Pass, Any], None]] = []  # given the iterator too
batch_observers: list[Callable[[Pass, Any], None]] = []
end_observers: list[Callable[[Pass], None]] = []


class _Counts:
    started = trained = 0


counts = _Counts()


def _source_of(sampler: Any) -> int:
    """A number for the dataset, since a program may build a new sampler of it in each epoch."""
    try:
        source = weakref.ref(safe_introspection.attribute(sampler, "dataset"))
    except TypeError:  # a plain list
        source = weakref.ref(sampler)
    key = id(source())
    if key not in _sources or _sources[key][0]() is None:
        _sources[key] = source, next(_serials)
    return _sources[key][1]


def _describe_sampler(sampler: Any) -> SamplerInfo | None:
    """Return None if a subclass computes one of the settings, since that would run its code."""
    names = ("num_replicas", "rank", "shuffle", "epoch", "seed")
    values = [safe_introspection.attribute(sampler, name, 0 if name == "seed" else None) for name in names]
    if not all(type(value) is bool or safe_introspection.is_integer(value) for value in values):
        return None
    replicas, rank, shuffle, epoch, seed = map(int, values)
    made_at, epoch_set_at = object_origins.made_at(sampler), object_origins.noted(sampler, "epoch_set_at")
    return SamplerInfo(_source_of(sampler), replicas, bool(shuffle), epoch + seed, seed, made_at, epoch_set_at, rank)


def _inner_sampler(wrappers: list[Any]) -> Any | None:
    """A plain DistributedSampler among their attributes, or those of what they wrap."""
    plain = sys.modules["torch.utils.data"].DistributedSampler.__iter__
    for _ in range(_DEEPEST_WRAPPING):
        held = [(name, one) for wrapper in wrappers for name, one in safe_introspection.attributes(wrapper).items()]
        wrappers = [one for name, one in held if "sampler" in f"{name} {type(one).__name__}".lower()]
        for one in wrappers:
            if getattr(type(one), "__iter__", None) is plain:
                return one
    return None


class Pass:
    def __init__(self, loader: Any, iterator: Any) -> None:
        data = sys.modules["torch.utils.data"]
        self.batches = 0
        self.exhausted = self.has_fed = False
        self.number: int | None = None  # among the training passes, once it is one
        sampler, batch_sampler = (safe_introspection.attribute(loader, name) for name in ("sampler", "batch_sampler"))
        self.is_batched = batch_sampler is not None
        self.position, self.workers = stack_frames.user_position(), iterator._num_workers
        self.iterable = safe_introspection.is_a(iterator._dataset, data.IterableDataset)
        self.size: int | None = None
        self.sampler: SamplerInfo | None = None
        self.built_at = object_origins.made_at(loader)
        self.dataset: DatasetInfo | None = None
        self._is_described = not self.iterable and counts.trained < PASSES_WITH_SAMPLES
        samplers: list[Any] = [sampler, safe_introspection.attribute(batch_sampler, "sampler")]
        plain = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
        self.is_unsplit = type(samplers[1]) in plain and type(batch_sampler) is data.BatchSampler
        self.replaces = any(type(one) in plain and getattr(one, "replacement", False) for one in samplers)
        self.has_epochs = any(
            hasattr(type(one), "set_epoch")
            and safe_introspection.attribute(one, "shuffle", not hasattr(type(one), "shuffle")) is True
            for one in (*samplers, batch_sampler)
        )
        for one in samplers:
            # A subclass with its own __iter__ may mean something else by these attributes.
            if getattr(type(one), "__iter__", None) is data.DistributedSampler.__iter__:
                self.sampler = _describe_sampler(one)
        inner = _inner_sampler([sampler, batch_sampler]) if self._is_described and not self.sampler else None
        self.inner_sampler = None if inner is None else _describe_sampler(inner)
        self.worker_seed: int | None = None

    def describe_dataset(self, dataset: Any) -> None:
        """Call this after the first batch, since a sampler may not ask for the dataset's length before it."""
        self.size = None if self.iterable else dataset_identity.size_of(dataset)
        self.dataset = dataset_identity.describe(dataset) if self._is_described else None

    def as_event(self, model: trained_models.Model) -> TrainingEpoch:
        event = TrainingEpoch(model.identity, self.iterable, self.workers, self.size, self.sampler, self.position)
        event.is_unsplit, event.replaces, event.has_epochs = self.is_unsplit, self.replaces, self.has_epochs
        event.number, event.built_at, event.dataset = self.number or 0, self.built_at, self.dataset
        event.inner_sampler, event.worker_seed = self.inner_sampler, self.worker_seed
        return event


def _started(iterator: Any, loader: Any) -> None:
    counts.started += 1
    if safe_introspection.is_a(iterator, sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter):
        if id(iterator) not in _passes:  # persistent workers keep theirs
            weakref.finalize(iterator, _passes.pop, id(iterator), None).atexit = False
        _passes[id(iterator)] = Pass(loader, iterator)
        _passes[id(iterator)].worker_seed = int(iterator._base_seed) if iterator._num_workers else None
        notify_all(start_observers, _passes[id(iterator)], iterator)


def _gave_batch(batch: Any, iterator: Any) -> None:
    current = _passes.get(id(iterator))
    if current:
        if current not in _fetched:
            _fetched.append(current)
        if current.number is None and _stepped not in checked_steps.observers:
            checked_steps.observers.append(_stepped)
        current.batches += 1
        if current.batches == 1:
            current.describe_dataset(iterator._dataset)
        notify_all(batch_observers, current, batch)


def _ran_out(_: BaseException, iterator: Any) -> None:
    if id(iterator) in _passes:
        ended = _passes[id(iterator)]
        ended.exhausted = True
        notify_all(end_observers, ended)


def _main_pass(fetched: list[Pass]) -> Pass | None:
    """Of several, one may be a look at validation data, or a small set that every rank replays. A second step tells."""
    if len(fetched) == 1:
        return fetched[0]
    steady = [one for one in fetched if one in _fetched_before]
    if any(one.number is not None for one in steady):
        return None
    return max(steady, key=lambda one: (one.sampler is not None, one.size or sys.maxsize), default=None)


def _stepped(model: trained_models.Model, _: Any) -> None:
    if not _fetched or (model.identity.kind == "loose" and trained_models.wrapped):
        return
    if all(one.number is not None for one in _fetched):  # as in nearly every step, so wait for a new pass
        checked_steps.observers.remove(_stepped)
    fetched = [one for one in _fetched if not one.exhausted]
    _fetched.clear()
    current = _main_pass(fetched)
    _fetched_before[:] = fetched
    if current and current.number is None:
        current.number, counts.trained = counts.trained, counts.trained + 1
        loop = model.identity.number, current.position
        _logged_passes[loop] += 1
        if _logged_passes[loop] <= _MAX_PASSES:
            measure(current.as_event(model))


def _epoch_set(_: None, sampler: Any, *__: Any, **___: Any) -> None:
    object_origins.notes_on(sampler)["epoch_set_at"] = stack_frames.user_position()


def _watch(data: Any) -> None:
    dataset_identity.watch_lengths(data)
    observe(data.DataLoader, "__iter__", after=_started)
    observe(data.dataloader._BaseDataLoaderIter, "__next__", after=_gave_batch, failed=_ran_out)
    observe(data.DistributedSampler, "set_epoch", after=_epoch_set)
    for kind in (data.DataLoader, data.DistributedSampler, data.Subset):
        observe(kind, "__init__", after=object_origins.note_making)


def install() -> None:
    when_imported("torch.utils.data", _watch)
