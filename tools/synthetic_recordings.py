"""Builds recordings of a large job by copying the ranks in a real recording of a two-rank job."""

from dataclasses import replace
from pathlib import Path

from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.recording import Node, Recording
from ddprepro.evidence.storage import RecordingWriter
from ddprepro.probe.protocol import Event, ModelEvent, ProcessGroupInitialized, ProcessStarted

RANKS_PER_NODE = 8
_FIRST_PID = 10_000_000


def _with_rank(event: Event, rank: int, world_size: int) -> Event:
    if isinstance(event, ProcessGroupInitialized):
        return replace(event, rank=rank, world_size=world_size)
    if isinstance(event, ProcessStarted):
        return replace(event, launched_rank=rank, launched_world_size=world_size)
    if isinstance(event, ModelEvent):
        return replace(event, ddp=replace(event.ddp, rank=rank, size=world_size))
    return event


def _build_node(real: Recording, ranks: range, world_size: int) -> tuple[Node, list[LoggedEvent[Event]]]:
    """Return one node and its events. Rank 0 is a copy of the real rank 0, and all others copy the real rank 1."""
    (node,) = real.nodes
    pids = {logged.event.rank: logged.pid for logged in real.logged_events(ProcessGroupInitialized)}
    events, logs, waits = [], [], []
    for rank in ranks:
        source_rank = min(rank, 1)
        pid = _FIRST_PID + rank
        originals = (logged for logged in real.events if logged.pid == pids[source_rank])
        events += [replace(logged, pid=pid, event=_with_rank(logged.event, rank, world_size)) for logged in originals]
        logs += [
            replace(log, rank=rank, pid=pid, world_size=world_size)
            for log in node.calls.logs
            if log.rank == source_rank
        ]
        waits.append(replace(node.stalls[-1].waits[source_rank], rank=rank, pid=pid, world_size=world_size))
    stalls = [replace(node.stalls[-1], waits=waits)]
    calls = replace(node.calls, logs=logs)
    return replace(node, ending="timeout", deadlock=[], waits=waits, stalls=stalls, calls=calls), events


def write_nodes(real: Recording, world_size: int, folder: Path) -> list[Path]:
    """Write one recording for each node, and return their folders. `real` must be the recording of a job that hung."""
    folders = []
    for first_rank in range(0, world_size, RANKS_PER_NODE):
        folders.append(folder / f"from_rank_{first_rank}")
        node, events = _build_node(real, range(first_rank, first_rank + RANKS_PER_NODE), world_size)
        RecordingWriter(folders[-1]).save(node, events, [])
    return folders
