"""Making one recording of those from a job's nodes. Their clocks play no part."""

from dataclasses import dataclass, replace

from ddprepro.errors import UsageError
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProcessGroupInitialized, ProcessStarted
from ddprepro.text import name_ranks


@dataclass(frozen=True)
class _Share:
    """One node's part of a job, at the job's start. A restart may deal the ranks out anew."""

    name: str
    recording: Recording
    ranks: set[int]
    world_size: int
    job: str | None


def _share(name: str, recording: Recording) -> _Share:
    if recording.is_attached and (waits := recording.waits):
        return _Share(name, recording, {wait.rank for wait in waits}, waits[0].world_size, None)
    if joined := recording.of(ProcessGroupInitialized):
        ranks = {one.rank for one in joined if one.job == joined[0].job}
        return _Share(name, recording, ranks, joined[0].world_size, joined[0].job)
    launched = [start for start in recording.of(ProcessStarted) if not start.restarts and start.launched_world_size]
    if ranks := {start.launched_rank for start in launched if start.launched_rank is not None}:
        return _Share(name, recording, ranks, launched[-1].launched_world_size or 0, None)
    raise UsageError(f"{name} holds no rank, so nothing ties it to the other recordings; analyse it alone")


def _difference(one: _Share, other: _Share) -> str | None:
    if one.recording.is_attached != other.recording.is_attached:
        return "attach made one, and check the other"
    if one.world_size != other.world_size:
        return f"their world sizes are {one.world_size} and {other.world_size}"
    if both := one.ranks & other.ranks:
        return f"each holds {name_ranks(both)}"
    if one.job and other.job and one.job != other.job:
        return "their ranks were not in the same run"
    return None


def join(recordings: list[tuple[str, Recording]]) -> Recording:
    """Each is of one node, and comes with the name to call it by."""
    if not recordings:
        raise UsageError("no recording was named")
    if len(recordings) == 1:
        return recordings[0][1]
    shares = sorted((_share(name, recording) for name, recording in recordings), key=lambda share: min(share.ranks))
    named = next((share for share in shares if share.job), shares[0])
    holders: dict[int, _Share] = {}
    for other in shares:
        for one in (*(holders.setdefault(rank, other) for rank in other.ranks), shares[0], named):
            if one is not other and (difference := _difference(one, other)):
                raise UsageError(f"{one.name} and {other.name} are not two nodes of one job: {difference}")
    return Recording(
        [share.recording.nodes[0] for share in shares],
        [replace(seen, node=number) for number, share in enumerate(shares) for seen in share.recording.events],
    )
