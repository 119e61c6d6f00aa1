"""Deciding for `attach` whether a rank makes progress, from a few seconds of stack snapshots and kernel counters."""

import contextlib
import re
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import psutil

from ddprepro.check.record.control_flow import enclosing_while_loop, is_polling
from ddprepro.check.record.rank_discovery import backend_threads
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import IN_DATALOADER, is_waiting, user_frames
from ddprepro.probe.library_frames import is_library_file
from ddprepro.probe.protocol import Frame

_MIN_MAIN_CPU_FRACTION = 0.03  # A thread that only polls uses less of a core, and a rank on a busy node gets more.
_MIN_HELPER_CPU_FRACTION = 0.1
_MIN_WAKEUPS = 3
_MAX_DISTINCT_STACKS_WHILE_WAITING = 3


class Activity(Enum):
    """What a rank did while it was watched."""

    IDLE = "idle"
    WAKING = "waking"  # It woke up but did almost no work, as in a retry loop or a slow training loop.
    WORKING = "working"


class KernelCounters(NamedTuple):
    """The CPU time and the wakeups of a rank's threads, as the kernel counts them."""

    main_cpu_seconds: float
    main_wakeups: float
    gloo_wakeups: float  # gloo's threads sleep until a collective is issued, or a peer responds
    helper_cpu_seconds: float  # of the other threads and the child processes

    def since(self, earlier: "KernelCounters") -> "KernelCounters":
        """Return the increase of each counter."""
        return KernelCounters(*(now - before for now, before in zip(self, earlier, strict=True)))


def _count_wakeups(thread: Path) -> int:
    with contextlib.suppress(OSError):
        return int(re.findall(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", (thread / "status").read_text())[0])
    return 0


def read_counters(process: psutil.Process) -> KernelCounters:
    main_thread = next(thread for thread in process.threads() if thread.id == process.pid)
    main_seconds = main_thread.user_time + main_thread.system_time
    helper_seconds = sum(process.cpu_times()[:4]) - main_seconds
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            helper_seconds += sum(child.cpu_times()[:4])
    gloo_wakeups = sum(_count_wakeups(path) for path, name in backend_threads(process.pid).items() if "runloop" in name)
    main_wakeups = _count_wakeups(Path(f"/proc/{process.pid}/task/{process.pid}"))
    return KernelCounters(main_seconds, main_wakeups, gloo_wakeups, helper_seconds)


def uses_gpu(pid: int) -> bool:
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        return bool(re.search(r"/dev/(nvidia-uvm|nvidia\d|kfd)", maps))
    return False


def most_common_stack(stacks: list[list[Frame]]) -> list[Frame]:
    return list(Counter(map(tuple, stacks)).most_common(1)[0][0])


def _may_poll_in_library(stack: list[Frame], base: Path) -> bool:
    """Return True if library code that the user's code called is in a `while` loop."""
    last_user_index = max((index for index, frame in enumerate(stack) if not is_library_file(frame.file)), default=0)
    return any(enclosing_while_loop(frame, base) for frame in stack[last_user_index + 1 :])


def classify_activity(state: RankState, stacks: list[list[Frame]], increase: KernelCounters, base: Path) -> Activity:
    """Classify a rank. `state` is from its most common stack, and `increase` is over `state.still_for` seconds."""
    if increase.gloo_wakeups >= _MIN_WAKEUPS:
        return Activity.WORKING
    distinct_stacks = set(map(tuple, stacks))
    user_stacks = {tuple(user_frames(list(stack))) for stack in distinct_stacks}
    if all(any(is_polling(frame, base) for frame in stack) for stack in user_stacks):
        return Activity.IDLE
    changes_lines = len(user_stacks) > 1
    helpers_are_busy = increase.helper_cpu_seconds / state.still_for > _MIN_HELPER_CPU_FRACTION
    if state.progress.accelerated:  # A wait for the GPU uses the CPU, and so do the backend's threads.
        is_loading = state.inside == IN_DATALOADER and helpers_are_busy
        has_many_stacks = len(distinct_stacks) > _MAX_DISTINCT_STACKS_WHILE_WAITING
        return Activity.WORKING if changes_lines or is_loading or has_many_stacks else Activity.IDLE
    if not is_waiting(state) and helpers_are_busy:
        return Activity.WORKING
    if state.inside or state.call == "new_group":  # These calls poll a store or a queue while they wait.
        return Activity.WORKING if changes_lines else Activity.IDLE
    if increase.main_cpu_seconds / state.still_for > _MIN_MAIN_CPU_FRACTION:
        return Activity.WORKING
    wakes_up = increase.main_wakeups >= _MIN_WAKEUPS and not _may_poll_in_library(most_common_stack(stacks), base)
    return Activity.WAKING if wakes_up or changes_lines else Activity.IDLE
