"""These functions group the events that the ranks recorded for the same model.

Only ranks that hold replicas of one model are compared. Ranks in other process groups may correctly have other weights
or other data.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from ddprepro.check.grouping import group_by
from ddprepro.check.replicas.weight_diff import layouts_by_number
from ddprepro.evidence.events import EventT, LoggedEvent
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import BufferChecksums, ModelEvent, ProcessGroupInitialized, RngStates, WeightChecksums

ModelEventT = TypeVar("ModelEventT", bound=ModelEvent)
StepEventT = TypeVar("StepEventT", WeightChecksums, RngStates, BufferChecksums)


def first_job_events(recording: Recording, event_type: type[EventT]) -> list[tuple[int, LoggedEvent[EventT]]]:
    """Return the events of one type as (rank, event) pairs.

    A command may run several jobs, one after another. Only the first process that had each rank is included.
    """
    starts = reversed(recording.logged_events(ProcessGroupInitialized))
    first_process_by_rank = {logged.event.rank: logged.process_key for logged in starts}
    ranks = {process: rank for rank, process in first_process_by_rank.items()}
    events = recording.logged_events(event_type)
    return [(ranks[logged.process_key], logged) for logged in events if logged.process_key in ranks]


def model_key(event: ModelEvent) -> str:
    """Return a key that is equal on all the ranks of the event's model: its data-parallel ranks, or its mesh."""
    return f"{event.ddp.kind} {event.ddp.number} {event.ddp.group}"


def has_wrapper(event: ModelEvent) -> bool:
    """Return True if the event's model is in DDP, FSDP or DeepSpeed."""
    return event.ddp.kind not in ("loose", "dtensor")


def events_by_model(
    recording: Recording,
    event_type: type[ModelEventT],
    split_by: Callable[[LoggedEvent[ModelEventT]], Hashable] = lambda _: None,
) -> list[list[LoggedEvent[ModelEventT]]]:
    """Return one group for each model and each value of `split_by`, with each rank's first event in rank order.

    Groups that have only one rank are left out.
    """
    groups: dict[Hashable, dict[int, LoggedEvent[ModelEventT]]] = defaultdict(dict)
    for _, logged in first_job_events(recording, event_type):
        groups[model_key(logged.event), split_by(logged)].setdefault(logged.event.ddp.rank, logged)
    return [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in groups.values() if len(by_rank) > 1]


def events_by_model_and_step(recording: Recording, event_type: type[StepEventT]) -> list[list[list[StepEventT]]]:
    """Return, for each model, the ranks' events at each step that at least two ranks recorded, earliest step first."""
    groups = events_by_model(recording, event_type, split_by=lambda logged: logged.event.step)
    steps = sorted(([logged.event for logged in group] for group in groups), key=lambda ranks: ranks[0].step)
    return group_by(steps, lambda ranks: model_key(ranks[0]))


def weights_by_replicas_and_step(recording: Recording) -> list[list[list[WeightChecksums]]]:
    """Return, for each set of parameters that have the same replicas, the ranks' weights at each checked step.

    A DDP model is one such set. Under HSDP or tensor parallelism, a model has one for each shard and each placement.
    """
    layouts = layouts_by_number(recording)
    groups: dict[Hashable, dict[int, dict[int, WeightChecksums]]] = defaultdict(lambda: defaultdict(dict))
    for _, logged in first_job_events(recording, WeightChecksums):
        weights, model = logged.event, logged.event.ddp
        if layout := layouts.get(weights.layout):
            key = model.kind, model.number, tuple(layout.replicas or model.group), layout.is_undeclared
            groups[key][weights.step].setdefault(model.rank, weights)
    by_step = ([ranks for _, ranks in sorted(steps.items()) if len(ranks) > 1] for steps in groups.values())
    return [[[ranks[rank] for rank in sorted(ranks)] for ranks in steps] for steps in by_step if steps]
