"""Findings about faults that raise nothing."""

import base64
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ddprepro.check.observation import Finding, Observation, some_of
from ddprepro.evidence.events import Event
from ddprepro.evidence.waits import name_ranks

_FEWEST_SHARED_SAMPLES = 8


def _peers(events: list[Event], *keys: str) -> list[list[Event]]:
    """Events about the same DDP from several of its ranks. Other groups may rightly hold other weights or data."""
    groups: dict[object, dict[int, Event]] = defaultdict(dict)
    for event in events:
        groups[(event["wrapper"], tuple(event["group"]), *(event[key] for key in keys))].setdefault(
            event["rank"], event
        )
    return [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in groups.values() if len(by_rank) > 1]


def _first_runs(observation: Observation, kind: str) -> list[Event]:
    """A command may run several jobs in turn. Only the first process to hold each rank is compared with its peers."""
    owners = {event["rank"]: event["pid"] for event in reversed(observation.of("joined"))}
    return [event for event in observation.of(kind) if owners.get(event["rank"]) == event["pid"]]


def shared_parameters(observation: Observation) -> Iterator[Finding]:
    for events in _peers(_first_runs(observation, "storage")):
        users = Counter(memory for event in events for memory in set(event["memory"].values()))
        shared = {name: None for event in events for name, memory in event["memory"].items() if users[memory] > 1}
        if shared:
            ranks = name_ranks([event["rank"] for event in events if shared.keys() & event["memory"].keys()])
            message = f"{ranks} train the same memory, so each update lands once for every rank"
            evidence = [f"in shared storage: {some_of(list(shared))}"]
            yield Finding("shared_model_args", message, observation.location(events[0]), evidence)


def compared_steps(observation: Observation) -> list[list[Event]]:
    return sorted(_peers(_first_runs(observation, "checksums"), "step"), key=lambda events: events[0]["step"])


def _sums_by_name(event: Event, layouts: dict[int, Event]) -> dict[str, tuple[int]]:
    sums = struct.iter_unpack("<I", base64.b64decode(event["sums"]))
    return dict(zip(layouts[event["layout"]]["names"].split("\n"), sums, strict=False))


def parameter_drift(observation: Observation) -> Iterator[Finding]:
    reported = set()
    layouts = {event["layout"]: event for event in observation.of("layout")}
    for first, *others in compared_steps(observation):
        for other in others:
            if first["wrapper"] in reported or first["sums"] == other["sums"]:
                continue
            if not layouts.keys() >= {first["layout"], other["layout"]}:  # a full disk can spoil a line of the log
                continue
            ours, theirs = _sums_by_name(first, layouts), _sums_by_name(other, layouts)
            differing = [name for name, checksum in ours.items() if theirs.get(name, checksum) != checksum]
            if not differing:
                continue
            reported.add(first["wrapper"])
            message = f"parameters differ between ranks {first['rank']} and {other['rank']} after step {first['step']}"
            evidence = [f"differing: {some_of(differing)}"]
            if set(differing) <= set(layouts[first["layout"]]["late"].split("\n")):
                built = observation.location(first, "built_at")
                evidence.append(f"they were frozen or absent when DDP was built at {built}, so it never averages them")
                yield Finding("late_parameters", message, observation.location(first), evidence)
            else:
                evidence.append(
                    "the usual cause is a forward that goes round the wrapper; a step under no_sync, an unused "
                    "parameter or an update on one rank does the same"
                )
                yield Finding("bypass_wrapper", message, observation.location(first), evidence)


def overwritten_buffers(observation: Observation) -> Iterator[Finding]:
    events = observation.of("buffer_overwritten")
    for location in dict.fromkeys(map(observation.location, events)):
        names = sorted({event["name"] for event in events if observation.location(event) == location})
        message = "this forward overwrote a buffer that an earlier forward had saved, and backward then used it"
        yield Finding(
            "double_forward_buffer", message, location, [f"overwritten with rank 0's value: {some_of(names)}"]
        )


def sampler_faults(observation: Observation) -> Iterator[Finding]:
    passes: dict[tuple[int, int, int], list[Event]] = defaultdict(list)
    for event in observation.of("training_pass"):
        if event["sampler"]:
            passes[event["pid"], event["wrapper"], event["sampler"]["source"]].append(event)
    found = {}
    for events in passes.values():
        sampler, ranks, location = events[0]["sampler"], len(events[0]["group"]), observation.location(events[0])
        if sampler["replicas"] != ranks:
            message = f"the sampler splits the data {sampler['replicas']} ways, but {ranks} train on it"
            effect = (
                "some samples are never seen" if sampler["replicas"] > ranks else "ranks repeat each other's samples"
            )
            found["sampler_replicas", location] = message, [effect]
        if sampler["shuffle"] and len(events) > 1 and len({event["sampler"]["order"] for event in events}) == 1:
            message = (
                f"a shuffling DistributedSampler gave the same order in all {len(events)} training epochs compared"
            )
            found["missing_set_epoch", location] = message, ["its epoch never changed"]
    for (case, location), (message, evidence) in found.items():
        yield Finding(case, message, location, evidence)


def compared_samples(observation: Observation) -> list[tuple[Event, Event, set[int], set[int]]]:
    """Neighbouring ranks' first training passes, each with its samples' fingerprints."""
    seen: dict[int, list[int]] = defaultdict(list)
    for event in observation.of("samples"):
        seen[event["pid"]] += event["fingerprints"]

    def is_telling(event: Event) -> bool:
        # Where one rank's own samples look alike, so do two ranks'. An unsharded stream repeats once for each worker.
        copies = max(1, event["workers"]) if event["iterable"] else 1
        return 0 < 0.9 * len(seen[event["pid"]]) <= len(set(seen[event["pid"]])) * copies

    return [
        (one, other, set(seen[one["pid"]]), set(seen[other["pid"]]))
        for events in _peers(_first_runs(observation, "training_pass"))
        for one, other in pairwise(filter(is_telling, events))
    ]


def repeated_samples(observation: Observation) -> Iterator[Finding]:
    for one, other, ours, theirs in compared_samples(observation):
        count, shared = min(len(ours), len(theirs)), len(ours & theirs)
        # Two different shuffles of one unsplit dataset overlap in proportion to how much of it was seen.
        if_unsplit = min(1.0, count / one["size"]) if one["size"] else 1.0
        is_split = one["sampler"] and one["sampler"]["replicas"] > 1
        if shared >= max(_FEWEST_SHARED_SAMPLES, count * (0.9 if is_split else max(0.1, if_unsplit / 2))):
            message = f"ranks {one['rank']} and {other['rank']} train on the same samples"
            evidence = [f"{shared} of the first {count} distinct samples are identical on both"]
            case = "iterable_not_sharded" if one["iterable"] else "missing_sampler"
            yield Finding(case, message, observation.location(one), evidence)
            return
