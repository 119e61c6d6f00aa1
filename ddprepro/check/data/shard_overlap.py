"""Comparing the samples of one model's ranks: are they the same, and do they overlap by more than chance?"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise

from ddprepro.probe.protocol import DatasetInfo, Frame, SamplerInfo, TrainingEpoch

MIN_SAMPLES = 8
MOST = 0.9
# If ranks draw independently, a repeat is as likely within a rank as between it and any one other. So with these, two
# sound ranks are taken for overlapping shards less than once in 1,000.
_REPEATS_FOR_EACH_PEER = 10
_FOR_EACH_REPEAT_WITHIN = 3


@dataclass
class Shard:
    """One rank's batches, in one pass over a loader or else in its first steps."""

    rank: int
    position: Frame | None
    training: TrainingEpoch | None = None
    batches: list[list[int]] = field(default_factory=list)  # of fingerprints
    index_batches: list[list[int]] = field(default_factory=list)
    entry_batches: list[list[int]] = field(default_factory=list)
    is_whole: bool = False
    is_scrambled: bool = False
    share: float | None = None

    @cached_property
    def fingerprints(self) -> list[int]:
        return list(chain(*self.batches))

    @cached_property
    def indices(self) -> list[int]:
        return list(chain(*self.index_batches)) if all(self.index_batches) else []


def _in_step(ours: list[int], theirs: list[int]) -> bool:
    """The same samples in the same order, and not because they all look alike."""
    equal = [one for one, other in zip(ours, theirs, strict=False) if one == other]
    return len(set(equal)) >= MIN_SAMPLES and len(equal) >= MOST * min(len(ours), len(theirs))


def _before_any_repeat(streams: list[list[list[int]]]) -> int:
    """With no loader to tell, an epoch ends at the step in which a rank first meets one of its own samples again."""
    seen: list[set[int]] = [set() for _ in streams]
    for step, batches in enumerate(zip(*streams, strict=False)):
        if any(not own.isdisjoint(batch) for own, batch in zip(seen, batches, strict=True)):
            return step
        for own, batch in zip(seen, batches, strict=True):
            own.update(batch)
    return min(map(len, streams))


def _between(streams: list[list[list[int]]]) -> int:
    """Repeats of a sample that another rank has too."""
    distinct = [set(chain(*batches)) for batches in streams]
    return sum(map(len, distinct)) - len(set().union(*distinct))


@dataclass(frozen=True, eq=False)
class ShardComparison:
    """The shards of one model's ranks."""

    shards: list[Shard]

    @property
    def training(self) -> TrainingEpoch | None:
        return self.shards[0].training

    @cached_property
    def datasets(self) -> list[DatasetInfo]:
        found = [one.training.dataset for one in self.shards if one.training and one.training.dataset]
        return found if len(found) == len(self.shards) else []

    @cached_property
    def samplers(self) -> list[SamplerInfo]:
        """If every rank has a plain DistributedSampler that splits the data."""
        found = [one.training.sampler for one in self.shards if one.training and one.training.sampler]
        return found if len(found) == len(self.shards) and all(one.replicas > 1 for one in found) else []

    @cached_property
    def samplers_disagree(self) -> bool:
        """Otherwise they cannot give one index twice, other than to pad."""
        orders = {one.order if one.shuffle else None for one in self.samplers}
        ranks = [one.rank for one in self.samplers if one.rank is not None]
        is_split_apart = len({one.split for one in self.datasets}) > 1
        return bool(self.samplers) and (len(orders) > 1 or len(set(ranks)) < len(ranks) or is_split_apart)

    @cached_property
    def by_index(self) -> bool:
        """An index means the same sample to every rank. To use a DistributedSampler is to say so."""
        is_alike = len({(one.size, one.contents) for one in self.datasets}) == 1
        return (
            is_alike
            and all(one.indices for one in self.shards)
            and bool(self.datasets[0].contents or self.samplers_disagree)
        )

    @cached_property
    def epoch(self) -> list[list[list[int]]]:
        """Each rank's batches, of indices where those can be trusted."""
        streams = [one.index_batches if self.by_index else one.batches for one in self.shards]
        entries = [one.entry_batches for one in self.shards]
        if not self.by_index and all(map(all, entries)) and _between(entries) > _between(streams):
            streams = entries
        steps = None if self.training else _before_any_repeat(streams)
        return [batches[:steps] for batches in streams]

    @cached_property
    def distinct(self) -> list[set[int]]:
        return [set(chain(*batches)) for batches in self.epoch]

    @cached_property
    def drawn(self) -> int:
        return sum(len(batch) for batches in self.epoch for batch in batches)

    @property
    def is_whole(self) -> bool:
        """It has all of an epoch, from every rank."""
        ddp = self.training.ddp if self.training else None
        return bool(ddp and ddp.size == len(self.shards)) and all(one.is_whole for one in self.shards)

    @cached_property
    def is_telling(self) -> bool:
        enough = all(len(set(one.indices if self.by_index else one.fingerprints)) >= MIN_SAMPLES for one in self.shards)
        return enough and len(self.shards) > 1

    @property
    def is_ambiguous(self) -> bool:
        if self.by_index or not self.datasets or any(one.contents for one in self.datasets) or self.repeated:
            return False
        ours, theirs = (set(one.indices) for one in self.shards[:2])
        return len({one.size for one in self.datasets}) == 1 and len(ours & theirs) >= max(1, len(ours) / 4)

    @cached_property
    def repeated(self) -> int:
        """Samples that several ranks have."""
        return sum(ranks > 1 for ranks in Counter(chain(*self.distinct)).values())

    @cached_property
    def _most_by_chance(self) -> int:
        within = self.drawn - sum(map(len, self.distinct))
        return (len(self.shards) - 1) * (_REPEATS_FOR_EACH_PEER + _FOR_EACH_REPEAT_WITHIN * within)

    @cached_property
    def overlaps(self) -> bool:
        """More than padding, chance, or the repeated augmentation of one step's samples explains."""
        between = _between(self.epoch)
        if self.samplers and self.by_index:
            return self.samplers_disagree and between >= self.samplers[0].replicas
        if between < self._most_by_chance or (self.training and self.training.replaces):
            return False
        steps = min(map(len, self.epoch))
        in_one_step = sum(_between([[batches[step]] for batches in self.epoch]) for step in range(steps))
        if steps > 2 and in_one_step > MOST * between:
            return False
        if self.training:
            return steps == 1 or _between([batches[:-1] for batches in self.epoch]) > between / 4
        # Ranks that pass their shards round repeat each other's samples only from the second epoch on.
        has_ended = steps < min(len(one.batches) for one in self.shards) and self.repeated < MOST * len(
            self.distinct[0]
        )
        return has_ended or _between([batches[: steps // 2] for batches in self.epoch]) > 0

    @property
    def could_show_overlap(self) -> bool:
        """Had each rank shuffled in its own way."""
        if self.samplers and self.datasets:
            return True
        if self.training and self.training.replaces:
            return False
        each = self.drawn / len(self.shards)
        pool = self.drawn if self.is_whole else self.datasets[0].size if self.datasets else None
        if not self.training and len(self.epoch[0]) < len(self.shards[0].batches):
            pool = self.drawn
        expected = self.drawn - pool * (1 - (1 - min(1, each / pool)) ** len(self.shards)) if pool else 0
        return expected >= 1.5 * self._most_by_chance

    @cached_property
    def in_step(self) -> tuple[Shard, Shard] | None:
        """Two ranks that take the same samples in the same order."""
        by_start: dict[tuple[int, ...], Shard] = {}
        alike = [(by_start.setdefault(tuple(self._keys(one)[:MIN_SAMPLES]), one), one) for one in self.shards]
        for ours, theirs in (*pairwise(self.shards), *alike):
            is_same = _in_step(ours.fingerprints, theirs.fingerprints) or _in_step(self._keys(ours), self._keys(theirs))
            if is_same and ours is not theirs:
                return ours, theirs
        return None

    def _keys(self, shard: Shard) -> list[int]:
        return shard.indices if self.by_index else shard.fingerprints
