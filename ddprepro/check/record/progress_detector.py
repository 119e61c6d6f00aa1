"""Whether a rank is getting anywhere, from a few seconds of its stacks and of the kernel's counts."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import psutil

from ddprepro.check.record.control_flow import is_in_a_while_loop, is_polling
from ddprepro.check.record.rank_discovery import backend_threads
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import LOADER, is_waiting, user_frames
from ddprepro.probe.library_frames import is_library_file
from ddprepro.probe.protocol import Frame

_SHARE_OF_A_CORE = 0.03  # a thread that only polls takes less, and a rank on a crowded host gets more
_SHARE_OF_HELPERS = 0.1
_MIN_WAKES = 3
_MAX_STACKS_OF_A_WAIT = 3


class Motion(Enum):
    NONE = "none"
    STIRS = "stirs"  # with next to no work, as a loop of retries does, or a slow loop of steps
    WORKS = "works"


@dataclass(frozen=True)
class Counts:
    cpu_seconds: float  # these two are of the main thread
    wakes: int
    gloo_wakes: int  # of the threads that run gloo's collectives, which sleep until one is issued or is answered
    helpers_cpu_seconds: float  # of its other threads, and its children


def _wakes(thread: Path) -> int:
    with contextlib.suppress(OSError):
        return int(re.findall(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", (thread / "status").read_text())[0])
    return 0


def read_counts(process: psutil.Process) -> Counts:
    main = next(thread for thread in process.threads() if thread.id == process.pid)
    own = main.user_time + main.system_time
    gloo_wakes, helpers = 0, sum(process.cpu_times()[:4]) - own
    for thread in backend_threads(process.pid):
        with contextlib.suppress(OSError):
            gloo_wakes += _wakes(thread) if "runloop" in (thread / "comm").read_text() else 0
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            helpers += sum(child.cpu_times()[:4])
    wakes = _wakes(Path(f"/proc/{process.pid}/task/{process.pid}"))
    return Counts(own, wakes, gloo_wakes, helpers)


def uses_a_gpu(pid: int) -> bool:
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        return bool(re.search(r"/dev/(nvidia-uvm|nvidia\d|kfd)", maps))
    return False


def usual_stack(stacks: list[list[Frame]]) -> list[Frame]:
    return list(Counter(map(tuple, stacks)).most_common(1)[0][0])


def _polls(stack: list[Frame], base: Path) -> bool:
    return any(is_polling(frame, base) for frame in user_frames(stack))


def _may_poll_in_a_library(stack: list[Frame], base: Path) -> bool:
    last_own = max((index for index, frame in enumerate(stack) if not is_library_file(frame.file)), default=0)
    return any(is_in_a_while_loop(frame, base) for frame in stack[last_own + 1 :])


def motion(wait: RankState, stacks: list[list[Frame]], before: Counts, after: Counts, base: Path) -> Motion:
    """`wait` is its usual place."""
    if after.gloo_wakes - before.gloo_wakes >= _MIN_WAKES:
        return Motion.WORKS
    distinct = [list(stack) for stack in set(map(tuple, stacks))]
    if all(_polls(stack, base) for stack in distinct):
        return Motion.NONE
    changes_lines = len({tuple(user_frames(stack)) for stack in distinct}) > 1
    own_share = (after.cpu_seconds - before.cpu_seconds) / wait.still_for
    helpers_share = (after.helpers_cpu_seconds - before.helpers_cpu_seconds) / wait.still_for
    if wait.progress.accelerated:  # a wait for the device spins, or polls, and so do the backend's threads
        is_loading = wait.inside == LOADER and helpers_share > _SHARE_OF_HELPERS
        return Motion.WORKS if changes_lines or is_loading or len(distinct) > _MAX_STACKS_OF_A_WAIT else Motion.NONE
    if not is_waiting(wait) and helpers_share > _SHARE_OF_HELPERS:
        return Motion.WORKS
    if wait.inside or wait.call == "new_group":  # these poll a store, or a queue
        return Motion.WORKS if changes_lines else Motion.NONE
    if own_share > _SHARE_OF_A_CORE:
        return Motion.WORKS
    wakes = after.wakes - before.wakes >= _MIN_WAKES and not _may_poll_in_a_library(usual_stack(stacks), base)
    return Motion.STIRS if wakes or changes_lines else Motion.NONE
