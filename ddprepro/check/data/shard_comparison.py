"""This module tests whether the ranks' data shards are identical, or overlap more than chance explains."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise

from ddprepro.probe.protocol import DatasetInfo, Frame, SamplerInfo, TrainingEpoch

NEARLY_ALL = 0.9  # as a fraction
_MIN_SAMPLES = 8
# If the ranks draw independently, a sample is as likely to repeat within a rank as between it and any one other rank.
# With these two limits, correct data shards of two ranks are reported as overlapping less than once in 1,000 jobs.
_CHANCE_REPEATS_PER_RANK = 10
_CHANCE_REPEATS_PER_LOCAL_REPEAT = 3

BatchesByRank = list[list[list[int]]]


@dataclass
class DataShard:
    """The batches that one rank trained on: in one epoch of a DataLoader, or else in the rank's first steps."""

    rank: int
    position: Frame | None
    epoch: TrainingEpoch | None = None  # None if the batches are the inputs of the model
    batches: list[list[int]] = field(default_factory=list)  # a fingerprint of each sample's values
    index_batches: list[list[int]] = field(default_factory=list)  # each sample's index in the dataset
    entry_batches: list[list[int]] = field(default_factory=list)  # a checksum of its dataset entry, such as a file name
    is_complete: bool = False  # The whole epoch was recorded.
    is_shuffled: bool = False
    used_fraction: float | None = None  # the fraction of the DataLoaders' values that reached the model

    @cached_property
    def fingerprints(self) -> list[int]:
        return list(chain(*self.batches))

    @cached_property
    def indices(self) -> list[int]:
        """The dataset indices of all samples, or an empty list if any batch has no indices."""
        return list(chain(*self.index_batches)) if all(self.index_batches) else []

    def sample_ids(self, by_index: bool) -> list[int]:
        return self.indices if by_index else self.fingerprints


def _is_same_sequence(first: list[int], second: list[int]) -> bool:
    """Return True if two ranks have nearly the same samples in the same order, and those samples are not all alike."""
    equal = [sample for sample, other in zip(first, second, strict=False) if sample == other]
    return len(set(equal)) >= _MIN_SAMPLES and len(equal) >= NEARLY_ALL * min(len(first), len(second))


def _estimate_epoch_steps(batches_by_rank: BatchesByRank) -> int:
    """Return the number of steps before any rank repeats a sample. Without a DataLoader, that counts as one epoch."""
    samples_by_rank: list[set[int]] = [set() for _ in batches_by_rank]
    for step, batches in enumerate(zip(*batches_by_rank, strict=False)):
        for samples, batch in zip(samples_by_rank, batches, strict=True):
            if not samples.isdisjoint(batch):
                return step
            samples.update(batch)
    return min(map(len, batches_by_rank))


def _cross_rank_repeats(batches_by_rank: BatchesByRank, steps: slice = slice(None)) -> int:
    """Count the repeats of samples between ranks in the given steps. A sample that N ranks have counts N - 1 times."""
    distinct = [set(chain(*batches[steps])) for batches in batches_by_rank]
    return sum(map(len, distinct)) - len(set().union(*distinct))


@dataclass(frozen=True, eq=False)
class ShardComparison:
    """A comparison of the data shards of two or more ranks that train the same model."""

    shards: list[DataShard]

    @property
    def epoch(self) -> TrainingEpoch | None:
        """The first rank's DataLoader epoch, or None if the inputs of the model are compared."""
        return self.shards[0].epoch

    @cached_property
    def datasets(self) -> list[DatasetInfo]:
        """Each rank's dataset, or an empty list if that of any rank is unknown."""
        datasets = [shard.epoch.dataset for shard in self.shards if shard.epoch and shard.epoch.dataset]
        return datasets if len(datasets) == len(self.shards) else []

    @cached_property
    def samplers(self) -> list[SamplerInfo]:
        """Each rank's sampler, or an empty list unless all are plain DistributedSamplers that split the data."""
        samplers = [shard.epoch.sampler for shard in self.shards if shard.epoch and shard.epoch.sampler]
        is_split = all(sampler.replicas > 1 for sampler in samplers)
        return samplers if is_split and len(samplers) == len(self.shards) else []

    @property
    def subsets_differ(self) -> bool:
        """True if the ranks' DataLoaders read from Subsets with different indices."""
        return len({dataset.split for dataset in self.datasets}) > 1

    @cached_property
    def samplers_disagree(self) -> bool:
        """True if the DistributedSamplers can give the same index to two ranks, other than as padding."""
        orders = {sampler.order if sampler.shuffle else None for sampler in self.samplers}
        ranks = [sampler.rank for sampler in self.samplers if sampler.rank is not None]
        return bool(self.samplers) and (len(orders) > 1 or len(set(ranks)) < len(ranks) or self.subsets_differ)

    @cached_property
    def by_index(self) -> bool:
        """True if samples are compared by index, because an index means the same sample on every rank.

        Either the datasets were seen to have the same contents, or the program assumes so by using DistributedSamplers.
        """
        is_same_dataset = len({(dataset.size, dataset.contents) for dataset in self.datasets}) == 1
        has_indices = all(shard.indices for shard in self.shards)
        return is_same_dataset and has_indices and bool(self.datasets[0].contents or self.samplers_disagree)

    @cached_property
    def batches(self) -> BatchesByRank:
        """Each rank's batches in one epoch. A sample is its index if possible, or else its entry or fingerprint."""
        batches = [shard.index_batches if self.by_index else shard.batches for shard in self.shards]
        entries = [shard.entry_batches for shard in self.shards]
        if not self.by_index and all(map(all, entries)) and _cross_rank_repeats(entries) > _cross_rank_repeats(batches):
            batches = entries
        steps = None if self.epoch else _estimate_epoch_steps(batches)
        return [rank_batches[:steps] for rank_batches in batches]

    @cached_property
    def distinct_by_rank(self) -> list[set[int]]:
        return [set(chain(*batches)) for batches in self.batches]

    @cached_property
    def num_drawn(self) -> int:
        """The number of samples that all ranks drew together, including repeats."""
        return sum(len(batch) for batches in self.batches for batch in batches)

    @property
    def num_distinct(self) -> int:
        return len(set().union(*self.distinct_by_rank))

    @cached_property
    def num_shared(self) -> int:
        """The number of distinct samples that more than one rank drew."""
        return sum(ranks > 1 for ranks in Counter(chain(*self.distinct_by_rank)).values())

    @property
    def is_complete(self) -> bool:
        """True if the whole epoch was recorded on every rank that trains the model."""
        has_all_ranks = bool(self.epoch and self.epoch.ddp.size == len(self.shards))
        return has_all_ranks and all(shard.is_complete for shard in self.shards)

    @cached_property
    def has_enough_samples(self) -> bool:
        return all(len(set(shard.sample_ids(self.by_index))) >= _MIN_SAMPLES for shard in self.shards)

    @property
    def is_ambiguous(self) -> bool:
        """True if two ranks get different values for the same indices: from different data, or from augmentation."""
        if self.by_index or not self.datasets or any(dataset.contents for dataset in self.datasets) or self.num_shared:
            return False
        first, second = (set(shard.indices) for shard in self.shards[:2])
        return len({dataset.size for dataset in self.datasets}) == 1 and len(first & second) >= max(1, len(first) / 4)

    @cached_property
    def _max_chance_repeats(self) -> int:
        """The most repeats between ranks that are expected if the ranks draw their samples independently."""
        local_repeats = self.num_drawn - sum(map(len, self.distinct_by_rank))
        return (len(self.shards) - 1) * (_CHANCE_REPEATS_PER_RANK + _CHANCE_REPEATS_PER_LOCAL_REPEAT * local_repeats)

    @cached_property
    def overlaps(self) -> bool:
        """True if the ranks share more samples than padding, chance or repeated augmentation explains."""
        repeats = _cross_rank_repeats(self.batches)
        if self.samplers and self.by_index:
            return self.samplers_disagree and repeats >= self.samplers[0].replicas
        if repeats < self._max_chance_repeats or (self.epoch and self.epoch.replaces):
            return False
        steps = min(map(len, self.batches))
        same_step_repeats = sum(_cross_rank_repeats(self.batches, slice(step, step + 1)) for step in range(steps))
        if steps > 2 and same_step_repeats > NEARLY_ALL * repeats:
            return False  # Repeated augmentation gives one sample to several ranks in the same step.
        if self.epoch:  # Padding repeats samples only in the last batch.
            return steps == 1 or _cross_rank_repeats(self.batches, slice(-1)) > repeats / 4
        # Ranks that swap their data shards between epochs repeat each other's samples only from the second epoch on.
        has_epoch_ended = steps < min(len(shard.batches) for shard in self.shards)
        is_partial = self.num_shared < NEARLY_ALL * len(self.distinct_by_rank[0])
        return (has_epoch_ended and is_partial) or _cross_rank_repeats(self.batches, slice(steps // 2)) > 0

    @property
    def could_show_overlap(self) -> bool:
        """True if enough of the data was recorded to detect an overlap, if each rank had shuffled it differently."""
        if self.samplers and self.datasets:
            return True
        if self.epoch and self.epoch.replaces:
            return False
        dataset_size = self.datasets[0].size if self.datasets else 0
        if self.is_complete or (not self.epoch and len(self.batches[0]) < len(self.shards[0].batches)):
            dataset_size = self.num_drawn  # The ranks drew a whole epoch.
        if not dataset_size:
            return False
        fraction_per_rank = min(1, self.num_drawn / len(self.shards) / dataset_size)
        expected_distinct = dataset_size * (1 - (1 - fraction_per_rank) ** len(self.shards))
        return self.num_drawn - expected_distinct >= 1.5 * self._max_chance_repeats

    @cached_property
    def identical_pair(self) -> tuple[DataShard, DataShard] | None:
        """The data shards of two ranks that draw the same samples in the same order, or None if no two ranks do."""
        candidates = list(pairwise(self.shards))
        by_first_samples: dict[tuple[int, ...], DataShard] = {}
        for shard in self.shards:
            first_samples = tuple(shard.sample_ids(self.by_index)[:_MIN_SAMPLES])
            candidates.append((by_first_samples.setdefault(first_samples, shard), shard))
        for first, second in candidates:
            has_same_indices = self.by_index and _is_same_sequence(first.indices, second.indices)
            if first is not second and (has_same_indices or _is_same_sequence(first.fingerprints, second.fingerprints)):
                return first, second
        return None
