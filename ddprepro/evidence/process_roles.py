"""Working out from the logged events what role each process had in the job, and how it exited."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.model import Process, RaisedException
from ddprepro.probe import protocol
from ddprepro.probe.protocol import ChildExited, ChildLaunched, ChildStarted, ProcessGroupInitialized, ProcessStarted

_MAX_EXCEPTIONS_PER_PROCESS = 20


@dataclass
class _ProcessHistory:
    """A process, with the first event of each type that is about it."""

    process: Process = field(default_factory=Process)
    started: ProcessStarted | None = None
    started_at: float = 0.0
    launched_by: int | None = None
    child_started: ChildStarted | None = None
    group_init: ProcessGroupInitialized | None = None


def _histories_by_pid(events: Iterable[LoggedEvent[protocol.Event]]) -> dict[int, _ProcessHistory]:
    histories: dict[int, _ProcessHistory] = defaultdict(_ProcessHistory)
    for logged in events:
        event = logged.event
        history = histories[event.child if isinstance(event, ChildLaunched | ChildExited) else logged.pid]
        process = history.process
        match event:
            case ProcessStarted() if not history.started:
                history.started, history.started_at = event, logged.time
                process.node, process.pid = logged.process_key
            case ChildLaunched():
                history.launched_by = history.launched_by or logged.pid
            case ChildStarted():
                history.child_started = history.child_started or event
            case ProcessGroupInitialized():
                history.group_init = history.group_init or event
            case protocol.DdpCreated():
                process.built_ddp = True
            case ChildExited() if process.returncode is None:
                process.returncode, process.ended_at = event.returncode, logged.time
            case protocol.UncaughtException():
                raised = process.raised_in_threads if event.in_thread else process.raised
                if len(raised) < _MAX_EXCEPTIONS_PER_PROCESS:
                    raised.append(RaisedException(event.type, event.message, event.frames, logged.time))
            case _:
                pass
    return histories


def processes_in(
    events: Iterable[LoggedEvent[protocol.Event]], returncode: int | None, ended_at: float
) -> list[Process]:
    """Return the processes that one node's events describe, in the order in which they started.

    `returncode` and `ended_at` belong to the command itself. No event gives them, because its parent has no probe.
    """
    histories = sorted(_histories_by_pid(events).values(), key=lambda history: history.started_at)
    processes: dict[int, Process] = {}
    for history in histories:
        if history.started:
            process = history.process
            # The parent of a fork server's child is the server, and not the process that launched the child.
            parent = processes.get(history.launched_by or history.started.parent)
            _assign_role(history, history.started.launched_rank, parent, is_first=not processes)
            if not processes and process.returncode is None:
                process.returncode, process.ended_at = returncode, ended_at
            processes[process.pid] = process
    _mark_restarted_ranks(histories, probed_pids=set(processes))
    return list(processes.values())


def _mark_restarted_ranks(histories: list[_ProcessHistory], probed_pids: set[int]) -> None:
    """Set `was_restarted` on each rank that torchrun restarted.

    torchrun counts its restarts, but not those that follow a change of nodes. Such a restart is recognised when the
    same parent starts another rank after this one has failed.
    """
    attempts = [
        (history, history.started.parent, history.started.restarts)
        for history in histories
        if history.process.role == "rank" and history.started and history.started.restarts is not None
    ]
    max_restarts = max((restarts for _, _, restarts in attempts), default=0)
    last_start = {parent: history.started_at for history, parent, _ in attempts if parent in probed_pids}
    for history, parent, restarts in attempts:
        process = history.process
        has_successor = bool(process.returncode) and process.ended_at < last_start.get(parent, 0)
        process.was_restarted = restarts < max_restarts or has_successor


def _assign_role(history: _ProcessHistory, launched_rank: int | None, parent: Process | None, is_first: bool) -> None:
    """Decide whether a process is a rank, a DataLoader worker or a launcher. Any other process stays a helper."""
    process = history.process
    child = history.child_started
    under_rank = parent is not None and parent.role in ("rank", "worker")
    is_worker = child.loader_worker if child else bool(history.launched_by and under_rank)
    if init := history.group_init:
        process.role, process.rank = "rank", init.rank
        process.world_size, process.backend = init.world_size, init.backend
    elif is_worker:
        process.role = "worker"
    elif child and child.spawn_index is not None:
        process.role, process.rank = "rank", child.spawn_index
    elif launched_rank is not None and (is_first or (parent and not under_rank)):
        process.role, process.rank = "rank", launched_rank
    elif history.launched_by and not under_rank:
        process.role = "rank"  # It died while importing or unpickling, before it was told its rank.
    elif is_first:
        process.role = "launcher"
    if process.role == "rank" and parent and parent.role == "helper":
        parent.role = "launcher"
