"""Who each process was, and what became of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.model import Process, RaisedException
from ddprepro.probe.protocol import (
    ChildExited,
    ChildLaunched,
    ChildStarted,
    DdpCreated,
    Event,
    ProcessGroupInitialized,
    ProcessStarted,
    UncaughtException,
)

_MAX_EXCEPTIONS_EACH = 20


@dataclass
class _History:
    """The first of each kind of event about one process."""

    process: Process = field(default_factory=Process)
    started: ProcessStarted | None = None
    started_at: float = 0.0
    launched_by: int | None = None
    as_child: ChildStarted | None = None
    joined: ProcessGroupInitialized | None = None


def _histories(events: Iterable[LoggedEvent[Event]]) -> dict[int, _History]:
    histories: dict[int, _History] = defaultdict(_History)
    for seen in events:
        event = seen.event
        history = histories[event.child if isinstance(event, ChildLaunched | ChildExited) else seen.pid]
        process = history.process
        match event:
            case ProcessStarted() if not history.started:
                history.started, history.started_at = event, seen.time
                process.node, process.pid = seen.origin
            case ChildLaunched():
                history.launched_by = history.launched_by or seen.pid
            case ChildStarted():
                history.as_child = history.as_child or event
            case ProcessGroupInitialized():
                history.joined = history.joined or event
            case DdpCreated():
                process.built_ddp = True
            case ChildExited() if process.returncode is None:
                process.returncode, process.ended_at = event.returncode, seen.time
            case UncaughtException():
                raised = process.raised_in_threads if event.in_thread else process.raised
                if len(raised) < _MAX_EXCEPTIONS_EACH:
                    raised.append(RaisedException(event.type, event.message, event.frames, seen.time))
            case _:
                pass
    return histories


def processes_in(events: Iterable[LoggedEvent[Event]], returncode: int | None, ended_at: float) -> list[Process]:
    """From one host's events. `returncode` is that of the command itself, which no probed process reaps."""
    histories = sorted(_histories(events).values(), key=lambda history: history.started_at)
    processes: dict[int, Process] = {}
    for history in histories:
        if history.started:
            process, is_first = history.process, not processes
            # A fork server's children are launched by one process and born of another.
            parent = processes.get(history.launched_by or history.started.parent)
            _assign_role(history, history.started.launched_rank, parent, is_first)
            if is_first and process.returncode is None:
                process.returncode, process.ended_at = returncode, ended_at
            processes[process.pid] = process
    _mark_replaced(histories, launchers=set(processes))
    return list(processes.values())


def _mark_replaced(histories: list[_History], launchers: set[int]) -> None:
    """torchrun counts its restarts, except those for a change of nodes; then it is the parent of both attempts."""
    attempts = [
        (history, history.started.parent, history.started.restarts)
        for history in histories
        if history.process.role == "rank" and history.started and history.started.restarts is not None
    ]
    most_restarts = max((restarts for _, _, restarts in attempts), default=0)
    last_start = {parent: history.started_at for history, parent, _ in attempts if parent in launchers}
    for history, parent, restarts in attempts:
        process = history.process
        has_successor = bool(process.returncode) and process.ended_at < last_start.get(parent, 0)
        process.replaced = restarts < most_restarts or has_successor


def _assign_role(history: _History, launched_rank: int | None, parent: Process | None, is_first: bool) -> None:
    process, child, joined = history.process, history.as_child, history.joined
    under_rank = parent is not None and parent.role in ("rank", "worker")
    under_launcher = parent is not None and not under_rank
    if joined:
        process.role, process.rank = "rank", joined.rank
        process.world_size, process.backend = joined.world_size, joined.backend
    elif child.loader_worker if child else (history.launched_by and under_rank):
        process.role = "worker"
    elif child and child.spawn_index is not None:
        process.role, process.rank = "rank", child.spawn_index
    elif launched_rank is not None and (is_first or under_launcher):
        process.role, process.rank = "rank", launched_rank
    elif history.launched_by and not under_rank:
        process.role = "rank"  # it died while importing or unpickling, before it learnt its number
    elif is_first:
        process.role = "launcher"
    if process.role == "rank" and parent and parent.role == "helper":
        parent.role = "launcher"
