"""Matches the parameters of two runs where their names or their shapes are not the same."""

from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

from ddprepro.compare.obstacles import NotComparable
from ddprepro.compare.options import CompareOptions
from ddprepro.compare.run_log import ProcessLog, RunLog
from ddprepro.probe.replay.formats import FirstWeight, Step
from ddprepro.probe.replay.hand_splits import HandSplit, find_split
from ddprepro.text import join_with_limit

T = TypeVar("T")


def _unmatched(second: RunLog, outcome: str) -> list[str]:
    weights = second.first_weights.items()
    return [
        name for name, entries in weights if any(entry.is_parameter and entry.outcome == outcome for entry in entries)
    ]


def splits_of_second_run(first: RunLog, second: RunLog) -> dict[str, HandSplit]:
    """Return how the second run splits the parameters that are whole in the first, as FSDP1 does."""
    splits = {}
    for name in _unmatched(second, "other_shape"):
        entries, shape = second.first_weights[name], first.first_weights[name][0].shape
        is_plain = len(entries) == second.world_size and all(entry.offset is None for entry in entries)
        if is_plain and (
            split := find_split(shape, [entry.shape for entry in entries], [entry.file for entry in entries])
        ):
            splits[name] = split
    return splits


def _names_by_value(own: list[FirstWeight], whole: list[FirstWeight]) -> dict[str, str] | None:
    """Return the name in the whole model of each tensor of one rank. Return None unless each has an equal one there.

    Among equal tensors, such as biases of zeros, the right one is at the same distance from a tensor that is unique.
    """
    places = defaultdict(list)
    for place, weight in enumerate(whole):
        places[weight.file].append(place)
    shifts = {
        index: places[weight.file][0] - index for index, weight in enumerate(own) if len(places[weight.file]) == 1
    }
    if not shifts or not all(places[weight.file] for weight in own):
        return None
    names = {}
    for index, weight in enumerate(own):
        expected = [(abs(anchor - index), index + shift) for anchor, shift in shifts.items()]
        place = min(
            places[weight.file], key=lambda place: min((abs(place - at), distance) for distance, at in expected)
        )
        names[weight.name] = whole[place].name
    return names if len(set(names.values())) == len(names) else None


def _with_new_keys(values: dict[str, T], names: dict[str, str]) -> dict[str, T]:
    parts = {key: key.partition("\t") for key in values}
    return {names.get(name, name) + tab + state: values[key] for key, (name, tab, state) in parts.items()}


def _renamed(log: ProcessLog, names: dict[str, str]) -> ProcessLog:
    """Return a rank's log with other names. The outputs are dropped, since a module without tensors has no new name."""
    modules = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in names.items()}
    steps = [
        replace(
            step,
            tensors={kind: _with_new_keys(tensors, names) for kind, tensors in step.tensors.items()},
            groups=[replace(group, names=[names.get(name, name) for name in group.names]) for group in step.groups],
            outputs={},
            call_positions={
                modules[name]: position for name, position in step.call_positions.items() if name in modules
            },
        )
        for step in log.of(Step)
    ]
    weights = [replace(weight, name=names.get(weight.name, weight.name)) for weight in log.of(FirstWeight)]
    return ProcessLog(defaultdict(list, log.entries | {Step: steps, FirstWeight: weights}))


def renamed_like_second_run(first: RunLog, second: RunLog) -> RunLog | None:
    """Return the first run with the names of the second, if each rank numbers its own layers or experts from 0.

    The tensors are recognised by their first values, so this needs a job that initializes them alike in both runs.
    """
    if not _unmatched(second, "missing") + _unmatched(second, "other_shape") or second.world_size > 1:
        return None
    whole = [weight for weight in second.ranks[0].first_weights.values() if weight.outcome != "tied"]
    ranks = []
    for rank in first.ranks:
        own = [weight for weight in rank.first_weights.values() if weight.outcome != "tied"]
        if not (names := _names_by_value(own, whole)):
            return None
        ranks.append(_renamed(rank, names))
    return RunLog([*ranks, *(process for process in first.processes if not process.steps)])


def _require_readable(run: RunLog) -> None:
    names = dict.fromkeys(run.display_name(note.text) for note in run.notes("unreadable"))
    if names and not any(step.tensors["weights"] for step in run.step(run.step_numbers[0])):
        raise NotComparable(f"ddprepro cannot read the parameters of this job: {join_with_limit(list(names))}.")


def _shapes(run: RunLog, name: str) -> str:
    return " and ".join(dict.fromkeys(str(entry.shape) for entry in run.first_weights[name]))


def require_same_model(first: RunLog, second: RunLog, options: CompareOptions) -> None:
    """Raise NotComparable unless each parameter that is trained has its counterpart in the other run."""
    for run in (first, second):
        _require_readable(run)
    other_shape = _unmatched(second, "other_shape")
    if options.mode == "resumed":
        shared = [name for name in second.first_weights if name in first.first_weights]
        other_shape = [name for name in shared if _shapes(first, name) != _shapes(second, name)]
    if name := next(iter(other_shape), None):
        if _shapes(first, name) == _shapes(second, name):
            raise NotComparable(
                f"The ranks have different parameters with the name {second.display_name(name)}. "
                "In a pipeline, keep each layer's name from the whole model."
            )
        shapes = f"{_shapes(first, name)} in {options.first_name}, and {_shapes(second, name)} in {options.second_name}"
        raise NotComparable(f"The runs have different models. The shape of {second.display_name(name)} is {shapes}.")
    for run, other, run_name in ((first, second, options.first_name), (second, first, options.second_name)):
        needed = [name for step in run.step(run.step_numbers[0]) for name in step.tensors["gradients"]]
        alone = [name for name in needed if name not in other.first_weights] + _unmatched(run, "missing")
        if names := list(dict.fromkeys(map(run.display_name, alone))):
            raise NotComparable(f"The runs have different models. Only {run_name} has {join_with_limit(names)}.")
