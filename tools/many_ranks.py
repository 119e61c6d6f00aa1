"""Recordings of a large job, made by copying the ranks of a real one of two."""

from dataclasses import replace
from pathlib import Path

from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.recording import Node, Recording
from ddprepro.evidence.storage import RecordingWriter
from ddprepro.probe.protocol import Event, ModelEvent, ProcessGroupInitialized, ProcessStarted

RANKS_ON_A_NODE = 8
_FIRST_PID = 10_000_000


def _renumbered(event: Event, rank: int, world_size: int) -> Event:
    if isinstance(event, ProcessGroupInitialized):
        return replace(event, rank=rank, world_size=world_size)
    if isinstance(event, ProcessStarted):
        return replace(event, launched_rank=rank, launched_world_size=world_size)
    if isinstance(event, ModelEvent):
        return replace(event, ddp=replace(event.ddp, rank=rank, size=world_size))
    return event


def _node(real: Recording, ranks: range, world_size: int) -> tuple[Node, list[LoggedEvent[Event]]]:
    """Rank 0 is the real one's, and every other is a copy of its rank 1."""
    (node,) = real.nodes
    pids = {seen.event.rank: seen.pid for seen in real.seen(ProcessGroupInitialized)}
    events, logs, waits = [], [], []
    for rank in ranks:
        model, pid = min(rank, 1), _FIRST_PID + rank
        own = (seen for seen in real.events if seen.pid == pids[model])
        events += [replace(seen, pid=pid, event=_renumbered(seen.event, rank, world_size)) for seen in own]
        logs += [
            replace(one, rank=rank, pid=pid, world_size=world_size) for one in node.calls.logs if one.rank == model
        ]
        waits.append(replace(node.stalls[-1].waits[model], rank=rank, pid=pid, world_size=world_size))
    stalls, calls = [replace(node.stalls[-1], waits=waits)], replace(node.calls, logs=logs)
    return replace(node, ending="timeout", deadlock=[], waits=waits, stalls=stalls, calls=calls), events


def write_nodes(real: Recording, world_size: int, folder: Path) -> list[Path]:
    """`real` is of a job that hung."""
    folders = []
    for first in range(0, world_size, RANKS_ON_A_NODE):
        folders.append(folder / f"from_rank_{first}")
        node, events = _node(real, range(first, first + RANKS_ON_A_NODE), world_size)
        RecordingWriter(folders[-1]).save(node, events, [])
    return folders
