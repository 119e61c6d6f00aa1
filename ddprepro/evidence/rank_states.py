"""Working out from stack snapshots where each rank is, and whether all ranks are blocked."""

import time
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ddprepro.evidence.collectives import UNKNOWN_FRAME
from ddprepro.evidence.events import read_json_file, validate_as
from ddprepro.evidence.model import RankState
from ddprepro.probe import library_frames
from ddprepro.probe.library_frames import AUTOGRAD_FILES, C10D_FILE, DDP_FILE, distributed_call_of, is_library_file
from ddprepro.probe.protocol import Frame, StackSnapshot, WorkerSnapshot
from ddprepro.text import format_ranks

# If the next snapshot is this late, the rank has died or its snapshot thread cannot run. The last one proves nothing.
_MAX_SECONDS_LATE = 0.8
_MAX_POSITIONS_SHOWN = 16
# A wait in these is no deadlock: they return by themselves, or wait for processes that may not have started yet.
_NOT_A_DEADLOCK = {"init_process_group", "monitored_barrier", "destroy_process_group"}
_FUNCTIONAL_FILE = "torch/distributed/_functional_collectives.py"  # DTensor communicates through this module
IN_DATALOADER = "DataLoader"  # the value of RankState.inside while the rank waits for a DataLoader worker


def _blocking_call(frames: list[Frame]) -> str | None:
    """Return the distributed call in which a stack ends, or None if it ends elsewhere, such as in the user's code.

    This is where a rank is blocked. `enclosing_torch_call` instead tells what issued a collective, so it also looks
    further out, at an enclosing backward pass, at FSDP, and through the frames of other libraries.
    """
    innermost = frames[-1].file
    if not is_library_file(innermost):
        return None
    if innermost.endswith(AUTOGRAD_FILES):
        return "backward"
    in_torch = list(takewhile(lambda frame: "/torch/" in f"/{frame.file}", reversed(frames)))
    if any(frame.file.endswith(_FUNCTIONAL_FILE) and frame.function == "wait_tensor" for frame in in_torch):
        return "wait"
    call = None
    if innermost.endswith((C10D_FILE, DDP_FILE, "torch/distributed/utils.py")):
        for frame in in_torch:
            call = distributed_call_of(frame.file, frame.function) or call
    return call


def _non_deadlock_wait(frames: list[Frame]) -> str | None:
    """Return the name of the wait in which a stack ends, if it is one that does not count towards a deadlock."""
    for frame in takewhile(lambda frame: is_library_file(frame.file), reversed(frames)):
        if frame.file.endswith(C10D_FILE) and frame.function in _NOT_A_DEADLOCK:
            return frame.function
        if frame.file.endswith("torch/utils/data/dataloader.py") and frame.function == "_get_data":
            return IN_DATALOADER
    return None


def without_parent_frames(frames: list[Frame]) -> list[Frame]:
    """Drop the frames that a forked process has inherited from its parent, above those of multiprocessing."""
    return frames[library_frames.count_parent_frames([frame.file for frame in frames]) :]


def user_frames(frames: list[Frame]) -> list[Frame]:
    """Return the frames of this process that are in the user's code, and not in a library."""
    return [frame for frame in without_parent_frames(frames) if not is_library_file(frame.file)]


def rank_state_from_stack(frames: list[Frame], rank: int, world_size: int, pid: int) -> RankState:
    """Build a rank's state from its complete stack, which has the outermost frame first."""
    stack = user_frames(frames)
    inside = _non_deadlock_wait(frames)
    call = None if inside else _blocking_call(frames)
    return RankState(rank, call, (stack or frames)[-1], 0.0, world_size=world_size, pid=pid, stack=stack, inside=inside)


def _rank_state_from_snapshot(snapshot: StackSnapshot) -> RankState:
    state = rank_state_from_stack(snapshot.frames, snapshot.rank, snapshot.world_size, snapshot.pid)
    if snapshot.in_work_wait and not (state.call or state.inside):
        state = replace(state, call="wait")
    state = replace(state, still_for=snapshot.still_for, here_for=snapshot.here_for, alone_for=snapshot.alone_for)
    return replace(state, progress=snapshot.progress, threads=snapshot.threads)


def read_rank_states(folder: Path, base: Path) -> list[RankState]:
    """Return the state of each rank that has written a recent stack snapshot to the folder.

    A snapshot has no frames while the probe records an uncaught exception, or stops at exit. It is then ignored.
    """
    published = (read_json_file(path, base) for path in folder.glob("*.stack"))
    snapshots = [validate_as(StackSnapshot, data) for data in published if data]
    recent = [stack for stack in snapshots if stack.frames and time.monotonic() - stack.next_due < _MAX_SECONDS_LATE]
    return sorted(map(_rank_state_from_snapshot, recent), key=lambda state: state.rank)


def read_worker_stacks(folder: Path, base: Path) -> dict[int, list[list[Frame]]]:
    """Return the stacks of the DataLoader workers that are fetching a batch, keyed by the process id of their rank."""
    stacks: dict[int, list[list[Frame]]] = defaultdict(list)
    for path in sorted(folder.glob("*.worker")):
        if (data := read_json_file(path, base)) and Path("/proc", path.stem).exists():
            snapshot = validate_as(WorkerSnapshot, data)
            if snapshot.frames:
                stacks[snapshot.rank_pid].append(snapshot.frames)
    return stacks


def is_waiting(state: RankState) -> bool:
    """Return True if the rank's own stack snapshot shows that it is waiting for other ranks."""
    return bool(state.call or state.progress.unfinished or state.inside not in (None, IN_DATALOADER))


def is_in_training_step(state: RankState) -> bool:
    """Return True if the rank is in a backward pass, or in the forward pass of DDP or FSDP."""
    return state.call in ("backward", "DDP.forward", "FSDP.forward")


def is_point_to_point(state: RankState) -> bool:
    return state.call in ("send", "recv", "send_object_list", "recv_object_list")


def is_past(state: RankState, other: RankState) -> bool:
    """Return True if the first rank is at a later line than the other, in the function where their stacks split."""
    for frame, other_frame in zip(state.stack, other.stack, strict=False):
        if frame.line != other_frame.line or frame.function != other_frame.function:
            return frame.function == other_frame.function and frame.line > other_frame.line
    return False


def has_every_rank(states: list[RankState]) -> bool:
    """Return True if there is exactly one state for each rank of the job."""
    return bool(states) and sorted(state.rank for state in states) == list(range(states[0].world_size))


def all_ranks_blocked(states: list[RankState], seconds: float) -> bool:
    """Return True if every rank has been in a distributed call for this long, without using the CPU."""
    return has_every_rank(states) and all(state.call and state.still_for >= seconds for state in states)


def is_deadlock(states: list[RankState], seconds: float) -> bool:
    """Return True if every rank is blocked, and no rank has another thread that could release them."""
    return all_ranks_blocked(states, seconds) and all(state.alone_for >= seconds for state in states)


def describe_frame(frame: Frame) -> str:
    return f"{frame.location}: {frame.source}" if frame.source else frame.location


def describe_rank_states(states: list[RankState]) -> list[str]:
    """Return one line for each position and the ranks that are there, such as "ranks 0-1 in recv at train.py:13"."""
    ranks_at: dict[str, list[int]] = defaultdict(list)
    for state in states:
        call = state.call or state.inside
        line = f"at {describe_frame(state.frame)}" if state.frame != UNKNOWN_FRAME else "at an unknown line"
        ranks_at[f"in {call} {line}" if call else line].append(state.rank)
    lines = [f"{format_ranks(ranks)} {position}" for position, ranks in ranks_at.items()]
    if len(lines) > _MAX_POSITIONS_SHOWN:
        lines[_MAX_POSITIONS_SHOWN:] = [f"and {len(lines) - _MAX_POSITIONS_SHOWN} more positions"]
    return lines
