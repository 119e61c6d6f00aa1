"""Follow the waits between ranks, across process groups, to the ranks that hold the others up.

The wait-for graph leads from each rank to the ranks that must do something before its calls can complete. The ranks
to look at are those that others wait for, and that themselves wait for no rank, or only for each other.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.evidence.unfinished_calls import DumpedRank, UnfinishedCall

# Some ranks can complete these before the others have started.
_ROOTED_OPERATIONS = ("broadcast", "reduce", "gather", "scatter")
_CollectiveKey = tuple[str, int]  # the name of a process group, and the number of a collective in it
_Edge = tuple[Hashable, Hashable]


@dataclass(frozen=True)
class Blocker:
    """One rank, or several together, that other ranks are waiting for.

    Attributes:
        kind: Why they hold the others up.

            - "not_issued": The rank has not issued `call`, and does not wait for any rank.
            - "not_completed": The rank has issued `call`, which its peers have completed.
            - "not_started": The rank has issued `call`, but only its peers' devices have started it.
            - "no_dump": Every other rank that takes part in `call` is in it, and these ranks have no dump.
            - "same_call": All the ranks that take part in `call` are in it, but it does not complete.
            - "skipped": The rank has gone on to other process groups where it always issued `call` before.
            - "cycle": The ranks are in different calls, and wait for each other.
        callers: The ranks that have issued `call`, and are waiting for it.
    """

    kind: Literal["not_issued", "not_completed", "not_started", "no_dump", "same_call", "skipped", "cycle"]
    ranks: list[int]
    call: UnfinishedCall
    callers: list[int]


@dataclass(frozen=True)
class Blockers:
    """The ranks that hold the others up in one job, and all the ranks that wait for them, directly or not."""

    all: list[Blocker] = field(default_factory=list)  # the lowest rank comes first
    held_up: set[int] = field(default_factory=set)

    def of_kind(self, kind: str) -> list[Blocker]:
        return [blocker for blocker in self.all if blocker.kind == kind]


class WaitGraph:
    """A wait-for graph. A node that is not a rank stands for a collective, so that N ranks need 2N edges."""

    def __init__(self, edges: Iterable[_Edge]) -> None:
        import networkx  # It is imported late, because few jobs need it.

        self._graph: networkx.DiGraph[Hashable] = networkx.DiGraph(list(edges))
        self._sinks = [set(nodes) for nodes in networkx.attracting_components(self._graph)]

    def closed_groups(self) -> list[tuple[set[int], bool]]:
        """Return each set of ranks that wait for no rank outside the set, and whether such a rank waits for them."""
        return [
            (_ranks_among(nodes), any(source not in nodes for source, _ in self._graph.in_edges(nodes)))
            for nodes in self._sinks
        ]

    def ranks_waiting_for(self, ranks: set[int]) -> set[int]:
        import networkx

        layers = networkx.bfs_layers(self._graph.reverse(copy=False), [rank for rank in ranks if rank in self._graph])
        return _ranks_among(node for layer in layers for node in layer) - ranks


def _ranks_among(nodes: Iterable[Hashable]) -> set[int]:
    return {node for node in nodes if isinstance(node, int)}


class _DumpedWaits:
    """The waits that the dumps of one job show."""

    def __init__(self, dumps: list[DumpedRank]) -> None:
        self.dumps = {dump.rank: dump for dump in dumps}
        self.members: dict[str, list[int]] = {}
        self._highest_issued: dict[str, int] = defaultdict(int)
        self._calls: dict[_CollectiveKey, dict[int, UnfinishedCall]] = defaultdict(dict)  # by rank
        self._absent: dict[_CollectiveKey, list[int]] = {}
        for dump in dumps:
            for name, group in dump.groups.items():
                self.members[name] = self.members.get(name) or group.members
                self._highest_issued[name] = max(self._highest_issued[name], group.last_issued * group.is_exact)
            for call in dump.unfinished:
                if call.peer is None:
                    self._calls[call.group, call.number][dump.rank] = call
        self._started = {key: [rank for rank in calls if calls[rank].is_started] for key, calls in self._calls.items()}

    def _last_issued(self, rank: int, group_name: str) -> int:
        """Return the number of a rank's latest collective. One that no other rank has issued cannot have completed."""
        group = self.dumps[rank].groups.get(group_name)
        return group.last_issued if group and group.last_issued <= self._highest_issued[group_name] else 0

    def absent_ranks(self, call: UnfinishedCall) -> list[int]:
        """Return the ranks whose dumps show that they have not issued this collective."""
        key = call.group, call.number
        if key not in self._absent:
            dumped = (rank for rank in self.members[call.group] if rank in self.dumps)
            self._absent[key] = [rank for rank in dumped if self._last_issued(rank, call.group) < call.number]
        return self._absent[key]

    def callers(self, call: UnfinishedCall) -> list[int]:
        return list(self._calls[call.group, call.number])

    def _first_calls(self, dump: DumpedRank) -> list[UnfinishedCall]:
        """Return the call that the rank is in, or all parts of it if it is a batch of sends and receives."""
        batches = groupby(dump.unfinished, lambda call: (call.group, call.number, call.peer is None))
        return next((list(calls) for _, calls in batches), [])

    def device_blocker(self, dump: DumpedRank) -> Blocker | None:
        """Return a blocker if the rank's device is behind in a collective that its peers have done their part of."""
        for call in dump.unfinished:
            is_first = call is dump.unfinished[0]
            if is_first and not call.is_started and (started := self._ranks_that_started(call, dump.rank)):
                return Blocker("not_started", [dump.rank], call, started)
            if call.peer is not None or not call.is_on_device:
                continue
            if self._is_completed_by_a_peer(call) and (is_first or call.operation not in _ROOTED_OPERATIONS):
                return Blocker("not_completed", [dump.rank], call, [])
        return None

    def _ranks_that_started(self, call: UnfinishedCall, rank: int) -> list[int]:
        """Return the ranks whose devices have started their part of this rank's call."""
        if call.peer is None:
            return self._started[call.group, call.number]
        peer_calls = self.dumps[call.peer].unfinished if call.peer in self.dumps else []
        matching = (other for other in peer_calls if (other.group, other.peer) == (call.group, rank))
        return [call.peer] * any(other.is_started and other.operation != call.operation for other in matching)

    def _is_completed_by_a_peer(self, call: UnfinishedCall) -> bool:
        """Return True if a peer has completed the collective, and it waits for no rank that has not issued it."""
        callers, members = self._calls[call.group, call.number], self.members[call.group]
        if self.absent_ranks(call) or len(callers) == len(members):
            return False
        dumped_count = sum(rank in self.dumps for rank in members)
        # If most ranks have not completed it, one that has may only have been ahead, or have written its dump later.
        return 2 * len(callers) <= dumped_count and (call.operation not in _ROOTED_OPERATIONS or len(callers) == 1)

    def edges(self, waiting: list[DumpedRank]) -> Iterator[_Edge]:
        """Yield the edges that lead from these ranks to the ranks that they wait for."""
        targets: dict[Hashable, list[int]] = {}  # by the node of a collective
        for dump in waiting:
            for call in dump.unfinished:
                if call.peer is None and self.absent_ranks(call):
                    targets["issue", call.group, call.number] = self.absent_ranks(call)
                    yield dump.rank, ("issue", call.group, call.number)
            for call in self._first_calls(dump):
                node = "run", call.group, call.number
                if call.peer is None and node not in targets:
                    targets[node] = self.callers(call)  # They may all have to complete earlier calls first.
                if call.peer is None or call.peer in self.dumps:
                    yield dump.rank, node if call.peer is None else call.peer
                else:
                    yield dump.rank, dump.rank
        yield from ((node, rank) for node, ranks in targets.items() for rank in ranks)

    @cached_property
    def _calls_that_wait_for(self) -> dict[int, tuple[UnfinishedCall, list[int]]]:
        """By rank, a call of other ranks that needs it, and those ranks. The call that a rank is in is preferred."""
        calls = [(index, call, dump) for dump in self.dumps.values() for index, call in enumerate(dump.unfinished)]
        waiting: dict[int, tuple[UnfinishedCall, list[int]]] = {}
        seen = set()
        for _, call, dump in sorted(calls, key=lambda item: (item[0], item[1].peer is not None)):
            if call.peer is None and (call.group, call.number) not in seen:
                seen.add((call.group, call.number))
                waiting = dict.fromkeys(self.absent_ranks(call), (call, self.callers(call))) | waiting
            elif call.peer is not None and call in self._first_calls(dump):
                waiting.setdefault(call.peer, (call, [dump.rank]))
        return waiting

    def classify(self, ranks: list[int], holds_others_up: bool) -> Blocker | None:
        """Say why ranks that wait for no other rank are blocked. Return None if the dumps show nothing wrong."""
        first_calls = {rank: self._first_calls(self.dumps[rank]) for rank in ranks}
        calls = [call for rank in ranks for call in first_calls[rank]]
        for call in {(call.group, call.number, call.peer): call for call in calls}.values():
            needed = self.members[call.group] if call.peer is None else [call.peer]
            if missing := [rank for rank in needed if rank not in self.dumps]:
                has_most_dumps = 2 * len(self.dumps) > max(map(len, self.members.values()))
                return Blocker("no_dump", missing, call, ranks) if has_most_dumps else None
        if len(ranks) == 1 and not any(call.is_on_device or call.peer is not None for call in calls):
            waiting = self._calls_that_wait_for.get(ranks[0])
            return Blocker("not_issued", ranks, *waiting) if waiting else None
        is_one_collective = len({(call.group, call.number, call.peer) for call in calls}) == 1
        is_one_transfer = len(calls) == 2 and {call.operation for call in calls} == {"send", "recv"}
        if is_one_collective or (is_one_transfer and calls[0].group == calls[1].group):
            return Blocker("same_call", ranks, calls[0], ranks) if holds_others_up else None
        return self._skip_among(first_calls) or Blocker("cycle", ranks, calls[0], ranks)

    def _skip_among(self, first_calls: dict[int, list[UnfinishedCall]]) -> Blocker | None:
        """Return the ranks of a cycle that have left their usual order of calls, if only one call shows any."""
        by_key = {
            (call.group, call.number, call.peer): (call, rank) for rank in first_calls for call in first_calls[rank]
        }
        skips = []
        for call, caller in by_key.values():
            absent = self.absent_ranks(call) if call.peer is None else [call.peer]
            groups = {rank: self.dumps[rank].groups.get(call.group) for rank in absent if rank in first_calls}
            if skipping := [rank for rank, group in groups.items() if group and group.is_overdue]:
                skips.append(Blocker("skipped", skipping, call, self.callers(call) if call.peer is None else [caller]))
        return skips[0] if len({tuple(skip.ranks) for skip in skips}) == 1 else None


@cached_per_recording
def find_blockers(recording: Recording) -> Blockers:
    """Return the ranks that hold the others up in a job's Flight Recorder dumps."""
    busy = [dump for dump in recording.dumps if dump.unfinished]
    if not busy:
        return Blockers()
    waits = _DumpedWaits(recording.dumps)
    on_device = {dump.rank: blocker for dump in busy if (blocker := waits.device_blocker(dump))}
    graph = WaitGraph(waits.edges([dump for dump in busy if dump.rank not in on_device]))
    # If no other rank has an unfinished call, a device that is behind may only have written its dump earlier.
    blockers = list(on_device.values()) if len(busy) > len(on_device) else []
    for ranks, holds_others_up in graph.closed_groups():
        if ranks.isdisjoint(on_device):
            blockers += filter(None, [waits.classify(sorted(ranks), holds_others_up)])
    involved = {rank for each in blockers for rank in (each.callers if each.kind == "no_dump" else each.ranks)}
    return Blockers(sorted(blockers, key=lambda blocker: blocker.ranks), graph.ranks_waiting_for(involved))
