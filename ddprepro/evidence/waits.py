"""Where the ranks are, and whether they are all stuck."""

import re
import time
from pathlib import Path

from ddprepro.evidence.events import read_published, typed
from ddprepro.evidence.model import Wait
from ddprepro.probe.library import is_library_file
from ddprepro.probe.protocol import Frame, StackSample
from ddprepro.text import name_ranks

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
    if not is_library_file(innermost):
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


def _as_wait(sample: StackSample, base: Path) -> Wait:
    # A forked rank still has its parent's frames, above those of multiprocessing.
    births = [index for index, frame in enumerate(sample.frames) if frame.file.endswith("multiprocessing/process.py")]
    own = [frame for frame in sample.frames[max(births, default=0) :] if not is_library_file(frame.file)]
    return Wait(
        rank=sample.rank,
        call=blocking_call(sample.frames, base),
        frame=(own or sample.frames)[-1],
        still_for=sample.still_for,
        here_for=sample.here_for,
        alone_for=sample.alone_for,
        world_size=sample.world_size,
        progress=sample.progress,
        threads=sample.threads,
        pid=sample.pid,
        stack=own,
    )


def read_waits(folder: Path, base: Path) -> list[Wait]:
    published = (read_published(path, base) for path in folder.glob("*.stack"))
    samples = [typed(StackSample, data) for data in published if data]
    # While the probe records an uncaught exception, or stops at exit, the program has no frame left.
    fresh = [sample for sample in samples if sample.frames and time.monotonic() - sample.next_due < _SECONDS_LATE]
    return sorted((_as_wait(sample, base) for sample in fresh), key=lambda wait: wait.rank)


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
