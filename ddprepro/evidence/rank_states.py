"""Where the ranks are, and whether they are all stuck."""

import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ddprepro.evidence.events import read_published, typed
from ddprepro.evidence.model import RankState
from ddprepro.probe.library_frames import is_library_file
from ddprepro.probe.protocol import Frame, StackSnapshot, WorkerSnapshot
from ddprepro.text import name_ranks

# If the next sample is this late, the rank has died or its sampler cannot run, and the last one proves nothing.
_SECONDS_LATE = 0.8
_MAX_PLACES = 16
_C10D = "torch/distributed/distributed_c10d.py"
_DDP = "torch/nn/parallel/distributed.py"
# These end by themselves, or wait for processes that may not have come yet.
_NOT_A_DEADLOCK = {"init_process_group", "monitored_barrier", "destroy_process_group"}
LOADER = "DataLoader"  # a rank is inside it while it waits for a worker


def blocking_call(frames: list[Frame]) -> str | None:
    """Return the distributed call that a stack ends in. A stack that ends in the user's code is in none."""
    innermost = frames[-1].file
    if not is_library_file(innermost):
        return None
    if innermost.endswith(("torch/autograd/__init__.py", "torch/autograd/graph.py")):
        return "backward"
    if not innermost.endswith((_C10D, _DDP, "torch/distributed/utils.py")):
        return None
    call = None
    for frame in reversed(frames):
        if "/torch/" not in f"/{frame.file}":
            break
        if frame.file.endswith(_C10D) and not frame.function.startswith("_") and frame.function != "wrapper":
            call = frame.function
        elif frame.file.endswith(_DDP) and frame.function in ("forward", "__init__"):
            call = f"DDP.{frame.function}"
    return None if call in _NOT_A_DEADLOCK else call


def _inside(frames: list[Frame]) -> str | None:
    for frame in reversed(frames):
        if not is_library_file(frame.file):
            break
        if frame.file.endswith(_C10D) and frame.function in _NOT_A_DEADLOCK:
            return frame.function
        if frame.file.endswith("torch/utils/data/dataloader.py") and frame.function == "_get_data":
            return LOADER
    return None


def without_parent_frames(frames: list[Frame]) -> list[Frame]:
    """A forked process still has its parent's frames, above those of multiprocessing."""
    births = [index for index, frame in enumerate(frames) if frame.file.endswith("multiprocessing/process.py")]
    return frames[max(births, default=0) :]


def user_frames(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in without_parent_frames(frames) if not is_library_file(frame.file)]


def rank_state_from_stack(frames: list[Frame], rank: int, world_size: int, pid: int) -> RankState:
    """From a whole stack, outermost frame first."""
    own, inside = user_frames(frames), _inside(frames)
    call = None if inside else blocking_call(frames)
    return RankState(rank, call, (own or frames)[-1], 0.0, world_size=world_size, pid=pid, stack=own, inside=inside)


def _as_wait(sample: StackSnapshot) -> RankState:
    wait = rank_state_from_stack(sample.frames, sample.rank, sample.world_size, sample.pid)
    return replace(
        wait,
        call=wait.call or ("wait" if sample.in_work_wait and not wait.inside else None),
        still_for=sample.still_for,
        here_for=sample.here_for,
        alone_for=sample.alone_for,
        progress=sample.progress,
        threads=sample.threads,
    )


def read_rank_states(folder: Path, base: Path) -> list[RankState]:
    published = (read_published(path, base) for path in folder.glob("*.stack"))
    samples = [typed(StackSnapshot, data) for data in published if data]
    # While the probe records an uncaught exception, or stops at exit, the program has no frame left.
    fresh = [sample for sample in samples if sample.frames and time.monotonic() - sample.next_due < _SECONDS_LATE]
    return sorted((_as_wait(sample) for sample in fresh), key=lambda wait: wait.rank)


def read_workers(folder: Path, base: Path) -> dict[int, list[list[Frame]]]:
    """The stacks of the DataLoader workers that are fetching, by their rank's process."""
    stacks: dict[int, list[list[Frame]]] = defaultdict(list)
    for path in sorted(folder.glob("*.worker")):
        if (data := read_published(path, base)) and Path("/proc", path.stem).exists():
            sample = typed(WorkerSnapshot, data)
            stacks[sample.rank_pid] += [sample.frames] if sample.frames else []
    return stacks


def is_waiting(wait: RankState) -> bool:
    """For other ranks, as far as its own sample shows."""
    return bool(wait.call or wait.progress.unfinished or wait.inside not in (None, LOADER))


def has_every_rank(waits: list[RankState]) -> bool:
    return bool(waits) and sorted(wait.rank for wait in waits) == list(range(waits[0].world_size))


def all_ranks_blocked(waits: list[RankState], seconds: float) -> bool:
    """Every rank has been motionless inside a distributed call."""
    return has_every_rank(waits) and all(wait.call and wait.still_for >= seconds for wait in waits)


def is_deadlock(waits: list[RankState], seconds: float) -> bool:
    """No rank, and no thread of one, is left to release the others."""
    return all_ranks_blocked(waits, seconds) and all(wait.alone_for >= seconds for wait in waits)


def describe_frame(frame: Frame) -> str:
    return f"{frame.location}: {frame.source}" if frame.source else frame.location


def _describe(wait: RankState) -> str:
    call = wait.call or wait.inside
    return f"{f'in {call} ' if call else ''}at {describe_frame(wait.frame)}"


def describe_rank_states(waits: list[RankState]) -> list[str]:
    """One line for each place, with the ranks that are there."""
    places: dict[str, list[int]] = {}
    for wait in waits:
        places.setdefault(_describe(wait), []).append(wait.rank)
    lines = [f"{name_ranks(ranks)} {place}" for place, ranks in places.items()]
    return lines[:_MAX_PLACES] + [f"and {len(lines) - _MAX_PLACES} more places"] * (len(lines) > _MAX_PLACES)
