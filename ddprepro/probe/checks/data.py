"""Which samples each rank trains on. A pass over a loader is training if a step follows its batch."""

from __future__ import annotations

import itertools
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, Callable, Iterator

from .. import frames, wrappers
from ..events import measure
from ..patching import notify, observe, when_imported
from ..protocol import Frame, Sampler, Samples, TrainingPass
from . import steps

_MOST_SAMPLES = 4096
_VALUES_PER_TENSOR = 128
_MOST_PASSES = 20  # of one loop; a long job has any number
_serials = itertools.count()
_sources: dict[int, tuple[Any, int]] = {}  # by id, since a dataset may be a tensor, whose == gives no truth value
_passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()  # by iterator
_fetched: Pass | None = None  # the source of the latest batch, until a step takes it
_training: Pass | None = None
_samples_left = _MOST_SAMPLES
_logged_passes: Counter[tuple[int, Frame | None]] = Counter()  # by wrapper and loop
batch_observers: list[Callable[[Pass], None]] = []
end_observers: list[Callable[[Pass], None]] = []


def _source_of(sampler: Any) -> int:
    """A number for the dataset, since a program may build a new sampler of it in each epoch."""
    try:
        source = weakref.ref(sampler.dataset)
    except TypeError:  # a plain list
        source = weakref.ref(sampler)
    key = id(source())
    if key not in _sources or _sources[key][0]() is None:
        _sources[key] = source, next(_serials)
    return _sources[key][1]


class Pass:
    def __init__(self, loader: Any) -> None:
        data = sys.modules["torch.utils.data"]
        self.batches = 0
        self.exhausted = self.trained = self.has_fed = False
        self.fingerprints: list[int] = []
        self.is_batched = loader.batch_sampler is not None
        self.position, self.workers = frames.user_position(), loader.num_workers
        self.iterable = isinstance(loader.dataset, data.IterableDataset)
        self.size = len(loader.dataset) if not self.iterable and hasattr(loader.dataset, "__len__") else None
        self.sampler: Sampler | None = None
        samplers: list[Any] = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
        plain = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
        self.is_unsplit = type(samplers[1]) in plain and type(loader.batch_sampler) is data.BatchSampler
        for sampler in samplers:
            # A subclass with its own __iter__ may mean something else by these attributes.
            if getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__:
                order = int(sampler.epoch + getattr(sampler, "seed", 0))
                self.sampler = Sampler(_source_of(sampler), sampler.num_replicas, bool(sampler.shuffle), order)

    def as_event(self, wrapper: wrappers.Wrapper) -> TrainingPass:
        return TrainingPass(
            wrapper.identity, self.iterable, self.workers, self.size, self.sampler, self.position, self.is_unsplit
        )


def _columns(batch: Any, depth: int = 0) -> Iterator[list[Any]]:
    """A list with one entry for each sample, from each tensor or list of strings in a batch."""
    if isinstance(batch, sys.modules["torch"].Tensor):
        if batch.device.type == "cpu" and str(batch.layout) == "torch.strided" and batch.dim() and batch.numel():
            rows = batch.detach().reshape(len(batch), -1)
            yield rows[:, :: (rows.shape[1] // _VALUES_PER_TENSOR) | 1].tolist()
    elif isinstance(batch, (list, tuple)) and batch and all(isinstance(item, str) for item in batch):
        yield [[zlib.crc32(item.encode(errors="replace"))] for item in batch]
    elif depth < 3 and isinstance(batch, (list, tuple, Mapping)):
        for part in itertools.islice(batch.values() if isinstance(batch, Mapping) else batch, 16):
            yield from _columns(part, depth + 1)


def _started(iterator: Any, loader: Any) -> None:
    if isinstance(iterator, sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter):
        _passes[iterator] = Pass(loader)


def _gave_batch(batch: Any, iterator: Any) -> None:
    global _fetched
    current = _fetched = _passes.get(iterator)
    if current:
        current.batches += 1
        for observer in batch_observers:
            notify(observer, current)
        # Only the first pass that trains is fingerprinted; one that has not trained yet gets a few batches' credit.
        wanted = current is _training if _training else current.batches <= 64
        if wanted and current.is_batched and len(current.fingerprints) < _samples_left:
            current.fingerprints += [hash(tuple(map(tuple, sample))) for sample in zip(*_columns(batch))]


def _ran_out(_: BaseException, iterator: Any) -> None:
    if iterator in _passes:
        ended = _passes[iterator]
        ended.exhausted = True
        for observer in end_observers:
            notify(observer, ended)


def _after_step(wrapper: wrappers.Wrapper, _: Any) -> None:
    global _fetched, _training, _samples_left
    current = _fetched
    if not current or current.exhausted:
        return
    _fetched = None
    if not current.trained:
        current.trained = True
        loop = wrapper.identity.number, current.position
        _logged_passes[loop] += 1
        if _logged_passes[loop] <= _MOST_PASSES:
            measure(current.as_event(wrapper))
        if _training:
            _samples_left = 0
    _training = current
    if current.fingerprints and _samples_left > 0:
        measure(Samples(current.fingerprints[:_samples_left]))
        _samples_left -= len(current.fingerprints)
    current.fingerprints = []


def _watch(module: Any) -> None:
    observe(module.DataLoader, "__iter__", after=_started)
    observe(module._BaseDataLoaderIter, "__next__", after=_gave_batch, failed=_ran_out)


def install() -> None:
    when_imported("torch.utils.data.dataloader", _watch)
    steps.observers.append(_after_step)
