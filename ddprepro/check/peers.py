"""Lining up what the ranks of one DDP recorded. Other groups may rightly hold other weights or data."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from ddprepro.evidence.events import Seen
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import DdpEvent, Joined, Samples, TrainingPass, Weights

D = TypeVar("D", bound=DdpEvent)


@dataclass(frozen=True)
class Shard:
    """What one rank trained on in its first pass."""

    training: TrainingPass
    fingerprints: list[int]

    def is_telling(self) -> bool:
        """Where one rank's own samples look alike, so do two ranks'."""
        copies = max(1, self.training.workers) if self.training.iterable else 1  # of a stream that is not sharded
        return 0 < 0.9 * len(self.fingerprints) <= len(set(self.fingerprints)) * copies


def peers(
    recording: Recording, kind: type[D], apart_by: Callable[[Seen[D]], Hashable] = lambda _: None
) -> list[list[Seen[D]]]:
    """Groups of two or more, with each rank's first event of the kind, in the order of the ranks."""
    # A command may run several jobs in turn. Only the first process to hold each rank is compared.
    holders = {seen.event.rank: seen.origin for seen in reversed(recording.seen(Joined))}
    groups: dict[Hashable, dict[int, Seen[D]]] = defaultdict(dict)
    for seen in recording.seen(kind):
        ddp = seen.event.ddp
        if holders.get(ddp.rank) == seen.origin:
            groups[ddp.number, tuple(ddp.group), apart_by(seen)].setdefault(ddp.rank, seen)
    return [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in groups.values() if len(by_rank) > 1]


def compared_weights(recording: Recording) -> list[list[Weights]]:
    """Earliest step first."""
    groups = peers(recording, Weights, apart_by=lambda seen: seen.event.step)
    return sorted(([seen.event for seen in group] for group in groups), key=lambda group: group[0].step)


def compared_samples(recording: Recording) -> list[tuple[Shard, Shard]]:
    """Neighbouring ranks."""
    fingerprints: dict[tuple[int, int], list[int]] = defaultdict(list)
    for samples in recording.seen(Samples):
        fingerprints[samples.origin] += samples.event.fingerprints
    pairs: list[tuple[Shard, Shard]] = []
    for group in peers(recording, TrainingPass):
        shards = [Shard(seen.event, fingerprints[seen.origin]) for seen in group]
        pairs += pairwise(filter(Shard.is_telling, shards))
    return pairs


def sampled_passes(recording: Recording) -> list[Seen[TrainingPass]]:
    return [seen for seen in recording.seen(TrainingPass) if seen.event.sampler]
