"""The Recording class, which holds all the data that the rules need to analyse a job."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Literal, TypeVar, get_args

from ddprepro.evidence.collectives import CollectiveTable
from ddprepro.evidence.events import EventT, LoggedEvent
from ddprepro.evidence.model import Process, RankState, Stall
from ddprepro.evidence.process_roles import processes_in
from ddprepro.evidence.unfinished_calls import DumpedRank
from ddprepro.probe.protocol import Event, Frame

# How a job ended. If its nodes ended in different ways, the value that comes first here counts for the job.
JobEnding = Literal["deadlock", "timeout", "cut_off", "interrupted", "steps", "exit", "attached"]
T = TypeVar("T")


@dataclass(frozen=True)
class LeftoverProcess:
    """A process that was still running after the user's command exited."""

    pid: int
    command: str


@dataclass(frozen=True)
class ProcessStack:
    """A process of the job that had no stack snapshot, as ddprepro read it from outside."""

    pid: int
    command: str
    frames: list[Frame] = field(default_factory=list)  # outermost first; empty if the process is not Python
    problem: str = ""  # why the stack of a Python process could not be read


@dataclass(frozen=True)
class Node:
    """What ddprepro observed on one node, from outside the job's processes.

    Recordings store this class. A field may be added with a default, but none may be renamed or removed.
    """

    ending: JobEnding  # "cut_off" until the job has ended; "attached" if the job ran without the probe
    host: str = ""
    command: list[str] = field(default_factory=list)
    returncode: int | None = None  # None if ddprepro killed the job
    ended_at: float = 0.0
    interrupted_at: float | None = None
    stderr: str = ""
    waits: list[RankState] = field(default_factory=list)  # the states of the ranks at the last poll
    deadlock: list[RankState] = field(default_factory=list)  # their states when a deadlock was proved
    doubts: list[str] = field(default_factory=list)  # the reasons why no deadlock was proved at the last poll
    obstacles: list[str] = field(default_factory=list)  # what would have prevented a proof, at any time in the job
    left_running: list[LeftoverProcess] = field(default_factory=list)
    evidence_lost: str | None = None  # why the probe could not write all of its data
    watch_fault: str | None = None  # an exception that ddprepro itself raised while it polled the ranks
    calls: CollectiveTable = field(default_factory=CollectiveTable)  # the ranks' collectives
    stalls: list[Stall] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what could not be checked in a job that ran without the probe
    left_open: list[str] = field(default_factory=list)  # files that were open for writing when --steps killed the job
    undecided_ranks: list[int] = field(default_factory=list)  # `attach` could not tell whether these make progress
    stacks_at_timeout: list[ProcessStack] = field(default_factory=list)  # of the processes that are not in `waits`

    @property
    def has_not_failed(self) -> bool:
        """Return True if the command exited with status 0, or was still training when --steps stopped it."""
        return self.returncode == 0 or (self.ending == "steps" and self.returncode is None)


@dataclass(frozen=True)
class Recording:
    """The events that the probe logged in one job, and what ddprepro observed on each of the job's nodes."""

    nodes: list[Node]
    events: list[LoggedEvent[Event]] = field(default_factory=list)  # in the order of logging, one node after another
    dumps: list[DumpedRank] = field(default_factory=list)  # Only `diagnose` has these, and they are never stored.
    _cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def _events_by_class(self) -> dict[type, list[LoggedEvent[Any]]]:
        events = defaultdict(list)
        for logged in self.events:
            for event_class in type(logged.event).__mro__:
                events[event_class].append(logged)
        return events

    def logged_events(self, event_class: type[EventT]) -> list[LoggedEvent[EventT]]:
        """Return the events of a class and of its subclasses, each with the process that logged it."""
        return list(self._events_by_class.get(event_class, []))

    def events_of(self, event_class: type[EventT]) -> list[EventT]:
        """Return the events of a class and of its subclasses."""
        return [logged.event for logged in self.logged_events(event_class)]

    @cached_property
    def processes(self) -> list[Process]:
        events_by_node = defaultdict(list)
        for logged in self.events:
            events_by_node[logged.node].append(logged)
        processes = []
        for index, node in enumerate(self.nodes):
            processes += processes_in(events_by_node[index], node.returncode, node.ended_at)
        return processes

    @cached_property
    def is_attached(self) -> bool:
        """Return True if the job ran without the probe, so that the data comes from `attach` or from dumps."""
        return all(node.ending == "attached" for node in self.nodes)

    @cached_property
    def deciding_node(self) -> Node:
        """The node whose ending and exit status are reported for the whole job."""
        return min(self.nodes, key=lambda node: (get_args(JobEnding).index(node.ending), not node.returncode))

    @property
    def rank_states(self) -> list[RankState]:
        """The last known state of each rank, from all nodes, ordered by rank."""
        return sorted((state for node in self.nodes for state in node.waits), key=lambda state: state.rank)

    @property
    def deadlock(self) -> list[RankState]:
        """The states of the ranks in a proved deadlock, if any. Only a node that has every rank can prove one."""
        return next((node.deadlock for node in self.nodes if node.deadlock), [])


def cached_per_recording(compute: Callable[[Recording], T]) -> Callable[[Recording], T]:
    """Decorate a function of a recording so that it runs once, however many rules need its result."""

    @wraps(compute)
    def cached(recording: Recording) -> T:
        if compute not in recording._cache:
            recording._cache[compute] = compute(recording)
        result: T = recording._cache[compute]
        return result

    return cached
