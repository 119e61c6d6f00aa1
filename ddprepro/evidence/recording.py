"""All that the analysis of a job needs, as plain data."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Literal, TypeVar, get_args

from ddprepro.evidence.collectives import CollectiveTable
from ddprepro.evidence.events import E, LoggedEvent
from ddprepro.evidence.model import Process, RankState, Stall
from ddprepro.evidence.processes import processes_in
from ddprepro.probe.protocol import Event

# Of several nodes' endings, the first here is the job's.
Ending = Literal["deadlock", "timeout", "cut_off", "interrupted", "steps", "exit", "attached"]
T = TypeVar("T")


@dataclass(frozen=True)
class LeftoverProcess:
    pid: int
    command: str


@dataclass(frozen=True)
class Node:
    """What one `check` saw from outside the job's processes. It is stored, so the protocol's rule holds here too."""

    ending: Ending  # cut_off until the job has ended; attached if the job ran without the probe
    host: str = ""
    command: list[str] = field(default_factory=list)
    returncode: int | None = None  # None if ddprepro ended the job
    ended_at: float = 0.0
    interrupted_at: float | None = None
    stderr: str = ""
    waits: list[RankState] = field(default_factory=list)  # at the last look
    deadlock: list[RankState] = field(default_factory=list)  # when one was proved
    doubts: list[str] = field(default_factory=list)  # why none was proved at the last look
    obstacles: list[str] = field(default_factory=list)  # what stood in the way of a proof at any time
    left_running: list[LeftoverProcess] = field(default_factory=list)
    evidence_lost: str | None = None  # and why
    watch_fault: str | None = None  # an error in looking at the ranks
    calls: CollectiveTable = field(default_factory=CollectiveTable)
    stalls: list[Stall] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what could not be seen of a job that ran without the probe
    left_open: list[str] = field(default_factory=list)  # files that were open for writing when --steps ended the job

    @property
    def has_not_failed(self) -> bool:
        """Return True if the command exited with status 0, or was still training when --steps ended it."""
        return self.returncode == 0 or (self.ending == "steps" and self.returncode is None)


@dataclass(frozen=True)
class Recording:
    nodes: list[Node]
    events: list[LoggedEvent[Event]] = field(default_factory=list)  # in the order of logging, one node after another

    @cached_property
    def _derived(self) -> dict[object, Any]:
        return {}

    @cached_property
    def _by_kind(self) -> dict[type, list[LoggedEvent[Event]]]:
        events = defaultdict(list)
        for seen in self.events:
            events[type(seen.event)].append(seen)
        return events

    def seen(self, kind: type[E]) -> list[LoggedEvent[E]]:
        if kind not in self._derived:
            is_final = not kind.__subclasses__()
            among = self._by_kind.get(kind, []) if is_final else self.events
            self._derived[kind] = [seen for seen in among if isinstance(seen.event, kind)]
        return list(self._derived[kind])

    def of(self, kind: type[E]) -> list[E]:
        return [seen.event for seen in self.seen(kind)]

    @cached_property
    def processes(self) -> list[Process]:
        events = defaultdict(list)
        for seen in self.events:
            events[seen.node].append(seen)
        found = []
        for number, node in enumerate(self.nodes):
            found += processes_in(events[number], node.returncode, node.ended_at)
        return found

    @cached_property
    def is_attached(self) -> bool:
        return all(node.ending == "attached" for node in self.nodes)

    @cached_property
    def deciding_node(self) -> Node:
        """The one whose end says most about the job's."""
        order = get_args(Ending)
        return min(self.nodes, key=lambda node: (order.index(node.ending), not node.returncode))

    @property
    def waits(self) -> list[RankState]:
        return sorted((wait for node in self.nodes for wait in node.waits), key=lambda wait: wait.rank)

    @property
    def deadlock(self) -> list[RankState]:
        """Only a node that has every rank can prove one."""
        return next((node.deadlock for node in self.nodes if node.deadlock), [])


def cached_per_recording(derive: Callable[[Recording], T]) -> Callable[[Recording], T]:
    """For what several rules work out from a recording."""

    @wraps(derive)
    def remembered(recording: Recording) -> T:
        if derive not in recording._derived:
            recording._derived[derive] = derive(recording)
        result: T = recording._derived[derive]
        return result

    return remembered
