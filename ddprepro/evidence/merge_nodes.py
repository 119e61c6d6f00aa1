"""Merging the recordings of a job's nodes into one recording. The nodes' clocks do not need to agree."""

from dataclasses import dataclass, replace

from ddprepro.errors import UsageError
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProcessGroupInitialized, ProcessStarted
from ddprepro.text import format_ranks


@dataclass(frozen=True)
class _NodeRecording:
    """One node's recording, with the ranks that the node had when the job started. A restart may reassign them."""

    name: str
    recording: Recording
    ranks: set[int]
    world_size: int
    job_id: str | None = None


def _identify_node(name: str, recording: Recording) -> _NodeRecording:
    if recording.is_attached and (states := recording.rank_states):
        return _NodeRecording(name, recording, {state.rank for state in states}, states[0].world_size)
    if inits := recording.events_of(ProcessGroupInitialized):
        ranks = {init.rank for init in inits if init.job == inits[0].job}
        return _NodeRecording(name, recording, ranks, inits[0].world_size, inits[0].job)
    starts = [
        start for start in recording.events_of(ProcessStarted) if not start.restarts and start.launched_world_size
    ]
    if ranks := {start.launched_rank for start in starts if start.launched_rank is not None}:
        return _NodeRecording(name, recording, ranks, starts[-1].launched_world_size or 0)
    raise UsageError(f"{name} contains no rank, so it cannot be matched with the other recordings; analyse it alone")


def _why_not_same_job(first: _NodeRecording, second: _NodeRecording) -> str | None:
    if first.recording.is_attached != second.recording.is_attached:
        return "one was recorded by attach and the other by check"
    if first.world_size != second.world_size:
        return f"their world sizes are {first.world_size} and {second.world_size}"
    if common_ranks := first.ranks & second.ranks:
        return f"both contain {format_ranks(common_ranks)}"
    if first.job_id and second.job_id and first.job_id != second.job_id:
        return "they were recorded in different runs"
    return None


def merge_recordings(recordings: list[tuple[str, Recording]]) -> Recording:
    """Merge recordings of one node each. Raise UsageError, with their names, if they are not from the same job."""
    if not recordings:
        raise UsageError("no recording was given; name at least one folder that check --record wrote")
    if len(recordings) == 1:
        return recordings[0][1]
    nodes = sorted((_identify_node(*named) for named in recordings), key=lambda node: min(node.ranks))
    node_with_job_id = next((node for node in nodes if node.job_id), nodes[0])
    node_by_rank: dict[int, _NodeRecording] = {}
    for node in nodes:
        for other in (*(node_by_rank.setdefault(rank, node) for rank in node.ranks), nodes[0], node_with_job_id):
            if other is not node and (reason := _why_not_same_job(other, node)):
                raise UsageError(f"{other.name} and {node.name} are not two nodes of the same job: {reason}")
    events = [replace(logged, node=index) for index, node in enumerate(nodes) for logged in node.recording.events]
    return Recording([node.recording.nodes[0] for node in nodes], events)
