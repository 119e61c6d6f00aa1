"""Lining up what the ranks of one model recorded. Other groups may rightly hold other weights or data."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from ddprepro.evidence.events import E, LoggedEvent
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import (
    BufferChecksums,
    ModelEvent,
    ProcessGroupInitialized,
    RngStates,
    TrainingEpoch,
    WeightChecksums,
)

D = TypeVar("D", bound=ModelEvent)
S = TypeVar("S", WeightChecksums, RngStates, BufferChecksums)


def of_the_first_job(recording: Recording, kind: type[E]) -> list[tuple[int, LoggedEvent[E]]]:
    """With the rank of each. A command may run several jobs in turn; only the first to hold a rank is compared."""
    holders = {seen.event.rank: seen.origin for seen in reversed(recording.seen(ProcessGroupInitialized))}
    ranks = {origin: rank for rank, origin in holders.items()}
    return [(rank, seen) for seen in recording.seen(kind) if (rank := ranks.get(seen.origin)) is not None]


def model_of(event: ModelEvent) -> str:
    """The same for the ranks that hold copies of one model."""
    return f"{event.ddp.kind} {event.ddp.number} {event.ddp.group}"


def peers(
    recording: Recording, kind: type[D], apart_by: Callable[[LoggedEvent[D]], Hashable] = lambda _: None
) -> list[list[LoggedEvent[D]]]:
    """Groups of two or more, with each rank's first event of the kind, in the order of the ranks."""
    groups: dict[Hashable, dict[int, LoggedEvent[D]]] = defaultdict(dict)
    for _, seen in of_the_first_job(recording, kind):
        groups[model_of(seen.event), apart_by(seen)].setdefault(seen.event.ddp.rank, seen)
    return [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in groups.values() if len(by_rank) > 1]


def by_model_and_step(recording: Recording, kind: type[S]) -> dict[str, list[list[S]]]:
    """For each model, the ranks' events at each step that two of them have. Earliest step first."""
    series: dict[str, list[list[S]]] = defaultdict(list)
    for group in sorted(peers(recording, kind, lambda seen: seen.event.step), key=lambda group: group[0].event.step):
        series[model_of(group[0].event)].append([seen.event for seen in group])
    return series


def sampled_passes(recording: Recording) -> list[LoggedEvent[TrainingEpoch]]:
    return [seen for seen in recording.seen(TrainingEpoch) if seen.event.sampler]
