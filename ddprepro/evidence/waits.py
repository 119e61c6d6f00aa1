"""Where the ranks are, and whether they are all stuck."""

import re
import time
from pathlib import Path

from ddprepro.evidence.events import read_frames, read_published
from ddprepro.evidence.model import Frame, Wait, is_library_file, last_user_frame

# If the next sample is this late, the rank has died or its sampler cannot run, and the last one proves nothing.
_SECONDS_LATE = 0.8
_C10D = "torch/distributed/distributed_c10d.py"
_DDP = "torch/nn/parallel/distributed.py"
# These end by themselves, or wait for processes that may not have come yet.
_NOT_A_DEADLOCK = {"init_process_group", "new_group", "monitored_barrier", "destroy_process_group"}
_ONLY_WAITS = re.compile(r"[^;#]*(?<!\bos)\.wait\(\)( for [^;#]*\])?\s*(#.*)?")
_MAKES_A_HANDLE = re.compile(rb"async_op ?= ?True|\b(isend|irecv|batch_isend_irecv)\(")


def _waits_on_a_handle(frame: Frame, base: Path) -> bool:
    """A handle's wait() is native, so it has no frame of its own, as a thread's or a process's would."""
    if not _ONLY_WAITS.fullmatch(frame.source):
        return False
    try:
        return bool(_MAKES_A_HANDLE.search((base / frame.file).read_bytes()))
    except OSError:
        return False


def blocking_call(frames: list[Frame], base: Path) -> str | None:
    """The distributed call that a stack ends in. One that ends in a hook of the user's is in none."""
    innermost = frames[-1].file
    if not is_library_file(innermost) and "/torch/" not in f"/{innermost}":
        return "wait" if _waits_on_a_handle(frames[-1], base) else None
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


def read_waits(folder: Path, base: Path) -> list[Wait]:
    waits = []
    for path in folder.glob("*.stack"):
        sample = read_published(folder, int(path.stem), "stack")
        # While the probe records an uncaught exception, or stops at exit, the program has no frame left.
        if sample and sample["frames"] and time.monotonic() - sample.pop("next_due") < _SECONDS_LATE:
            frames = read_frames(sample.pop("frames"), base)
            waits.append(Wait(call=blocking_call(frames, base), frame=last_user_frame(frames) or frames[-1], **sample))
    return sorted(waits, key=lambda wait: wait.rank)


def is_everyone(waits: list[Wait]) -> bool:
    return bool(waits) and sorted(wait.rank for wait in waits) == list(range(waits[0].world_size))


def all_wait(waits: list[Wait], seconds: float) -> bool:
    """Every rank has been motionless inside a distributed call."""
    return is_everyone(waits) and all(wait.call and wait.still_for >= seconds for wait in waits)


def is_deadlock(waits: list[Wait], seconds: float) -> bool:
    """No rank, and no thread of one, is left to release the others."""
    return all_wait(waits, seconds) and all(wait.alone_for >= seconds for wait in waits)


def describe_waits(waits: list[Wait]) -> list[str]:
    """One line for each place, with the ranks that are there."""
    places: dict[tuple[str | None, Frame], list[int]] = {}
    for wait in waits:
        places.setdefault((wait.call, wait.frame), []).append(wait.rank)
    return [
        f"{name_ranks(ranks)} {f'in {call} ' if call else ''}at {frame.location}: {frame.source}"
        for (call, frame), ranks in places.items()
    ]


def name_ranks(ranks: list[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    numbers = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"ranks {numbers}" if len(set(ranks)) > 1 else f"rank {numbers}"
