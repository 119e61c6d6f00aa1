"""Find out whether the job ended in a stall, and which ranks the others were waiting for."""

import re
import signal
from dataclasses import dataclass

from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.hangs.collective_matching import blocking_mismatches
from ddprepro.check.hangs.timeout_positions import ranks_without_snapshots
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_waiting
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ProcessGroupInitialized

_HANG_ERROR = re.compile(r"(?i)timed out|timeout|watchdog|mismatch between collectives")


@dataclass(frozen=True)
class FinalStall:
    """A stall from which the job never recovered."""

    states: list[RankState]
    seconds: float
    is_long: bool  # it lasted for --stall seconds, or for as long as `attach` watched
    waiting: list[RankState]  # the ranks that wait for other ranks
    stragglers: list[RankState]  # the ranks that do not
    unseen_ranks: list[int]  # ranks that are in none of the recordings, or whose stacks could not be read


def _is_caused_by_hang(failure: Failure) -> bool:
    """Return True if the failure is only a result of waiting for other ranks, such as a timeout."""
    raised = failure.raised
    if not raised:  # NCCL's watchdog aborts the process, and so does gloo if the collectives are incompatible.
        return failure.is_secondary or failure.process.returncode == -signal.SIGABRT
    in_a_call = any("torch/distributed/" in frame.file for frame in raised.frames[-1:]) or "gloo" in raised.message
    is_from_torch = in_a_call or raised.type.startswith("Dist") or "NCCL" in raised.message
    return failure.is_secondary or (is_from_torch and bool(_HANG_ERROR.search(raised.message)))


@cached_per_recording
def independent_failure(recording: Recording) -> Failure | None:
    """Return the job's first failure, unless it was caused by waiting for other ranks."""
    failure = first_failure(recording)
    return None if not failure or _is_caused_by_hang(failure) else failure


@cached_per_recording
def finished_ranks(recording: Recording) -> set[int]:
    """Return the ranks whose latest process exited with status 0."""
    rank_processes = [process for process in recording.processes if process.world_size and not process.was_restarted]
    latest = {process.rank: process for process in rank_processes}
    return {rank for rank, process in latest.items() if rank is not None and process.returncode == 0}


def _ranks_in_blocked_collectives(recording: Recording) -> set[int]:
    """Return the ranks that have called a collective that cannot complete. Under NCCL, their stacks do not show it."""
    mismatches = [mismatch for mismatch in blocking_mismatches(recording) if not mismatch.is_in_new_group_calls]
    return {rank for mismatch in mismatches for side in mismatch.sides if side.collective for rank in side.ranks}


@cached_per_recording
def find_final_stall(recording: Recording) -> FinalStall | None:
    """Return the stall in which the job ended, combined over all nodes, or None if it did not end in one."""
    stalls = [node.stalls[-1] for node in recording.nodes if node.stalls and not node.stalls[-1].is_over]
    has_succeeded = all(node.returncode == 0 and node.ending == "exit" for node in recording.nodes)
    if not stalls or has_succeeded or recording.deciding_node.ending == "steps" or probe_error(recording):
        return None
    if recording.is_attached and len(stalls) < len(recording.nodes):
        return None
    states = [state for stall in stalls for state in stall.waits]
    stalled_ranks = {state.rank for state in states}
    states += [state for state in ranks_without_snapshots(recording) if state.rank not in stalled_ranks]
    states.sort(key=lambda state: state.rank)
    blocked_ranks = _ranks_in_blocked_collectives(recording)
    seen_ranks = {state.rank for state in states} | finished_ranks(recording)
    last_init = recording.events_of(ProcessGroupInitialized)[-1:]
    world_size = max([state.world_size for state in states] + [event.world_size for event in last_init])
    return FinalStall(
        states,
        seconds=max(stall.seconds for stall in stalls),
        is_long=any(stall.is_long for stall in stalls),
        waiting=[state for state in states if is_waiting(state) or state.rank in blocked_ranks],
        stragglers=[state for state in states if not (is_waiting(state) or state.rank in blocked_ranks)],
        unseen_ranks=[rank for rank in range(world_size) if rank not in seen_ranks],
    )
