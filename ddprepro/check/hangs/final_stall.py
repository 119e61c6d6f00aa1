"""Whether a job came to a halt, and where its ranks were then."""

import re
import signal
from dataclasses import dataclass

from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.hangs.collective_matching import collective_matches
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_waiting
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ProcessGroupInitialized

_GAVE_UP = re.compile(r"(?i)timed out|timeout|watchdog|mismatch between collectives")


@dataclass(frozen=True)
class FinalStall:
    """A stall that the job never came out of."""

    waits: list[RankState]
    seconds: float
    is_long: bool
    waiting: list[RankState]  # for other ranks
    holders: list[RankState]  # the rest
    missing: list[int]  # ranks that are in none of the recordings, or could not be seen


def _gave_up(failure: Failure) -> bool:
    raised = failure.raised
    if not raised:  # NCCL's watchdog aborts, and so does gloo on calls that cannot meet
        return failure.is_after_effect or failure.process.returncode == -signal.SIGABRT
    in_a_call = any("torch/distributed/" in frame.file for frame in raised.frames[-1:]) or "gloo" in raised.message
    is_torchs = in_a_call or raised.type.startswith("Dist") or "NCCL" in raised.message
    return failure.is_after_effect or (is_torchs and bool(_GAVE_UP.search(raised.message)))


@cached_per_recording
def own_failure(recording: Recording) -> Failure | None:
    """The job's first failure, unless waiting for other ranks explains it."""
    failure = first_failure(recording)
    return None if not failure or _gave_up(failure) else failure


@cached_per_recording
def finished_ranks(recording: Recording) -> set[int]:
    ranks = [process for process in recording.processes if process.world_size and not process.replaced]
    latest = {process.rank: process for process in ranks}
    return {rank for rank, process in latest.items() if rank is not None and process.returncode == 0}


def _ahead(recording: Recording) -> set[int]:
    """The ranks that have made a call that cannot complete. Under NCCL, their stacks do not show it."""
    ends = [lineup.clash or lineup.shortfall for lineup in collective_matches(recording)]
    sides = [side for end in ends if end and not end.is_of_new_groups for side in end.sides]
    return {rank for side in sides if side.call for rank in side.ranks}


@cached_per_recording
def find_final_stall(recording: Recording) -> FinalStall | None:
    stalls = [node.stalls[-1] for node in recording.nodes if node.stalls and not node.stalls[-1].is_over]
    has_ended_well = all(node.returncode == 0 and node.ending == "exit" for node in recording.nodes)
    if not stalls or has_ended_well or recording.deciding_node.ending == "steps" or probe_error(recording):
        return None
    if recording.is_attached and len(stalls) < len(recording.nodes):
        return None
    waits = sorted((wait for stall in stalls for wait in stall.waits), key=lambda wait: wait.rank)
    ahead, seen = _ahead(recording), {wait.rank for wait in waits} | finished_ranks(recording)
    world_size = max(
        [wait.world_size for wait in waits]
        + [joined.world_size for joined in recording.of(ProcessGroupInitialized)[-1:]]
    )
    return FinalStall(
        waits,
        seconds=max(stall.seconds for stall in stalls),
        is_long=any(stall.is_long for stall in stalls),
        waiting=[wait for wait in waits if is_waiting(wait) or wait.rank in ahead],
        holders=[wait for wait in waits if not (is_waiting(wait) or wait.rank in ahead)],
        missing=[rank for rank in range(world_size) if rank not in seen],
    )
