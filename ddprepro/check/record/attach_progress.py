"""Deciding for `attach` whether a rank makes progress, from a few seconds of stack snapshots and kernel counters."""

import contextlib
import re
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import psutil

from ddprepro.check.record.attach_loops import have_variables_changed, would_show_an_iteration
from ddprepro.check.record.control_flow import enclosing_while_loop, is_polling
from ddprepro.check.record.py_spy import Snapshot, is_in_device_wait
from ddprepro.check.record.rank_discovery import backend_threads, thread_names
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import IN_DATALOADER, is_waiting, user_frames
from ddprepro.probe.library_frames import AUTOGRAD_THREAD_NAME, is_library_file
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
    UNKNOWN = "unknown"  # It was always in one line, where it may have waited for its GPU once or many times.


class KernelCounters(NamedTuple):
    """The CPU time and the wakeups of a rank's threads, as the kernel counts them."""

    main_cpu_seconds: float
    main_wakeups: float
    gloo_wakeups: float  # gloo's threads sleep until a collective is issued, or a peer responds
    helper_cpu_seconds: float  # of the other threads and the child processes
    autograd_wakeups: float  # The thread of a device sleeps until the rank starts a backward pass on that device.

    def since(self, earlier: "KernelCounters") -> "KernelCounters":
        """Return the increase of each counter."""
        return KernelCounters(*(now - before for now, before in zip(self, earlier, strict=True)))


def _count_wakeups(thread: Path) -> int:
    with contextlib.suppress(OSError):
        return int(re.findall(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", (thread / "status").read_text())[0])
    return 0


def _autograd_threads(pid: int) -> list[Path]:
    return [path for path, name in thread_names(pid).items() if name.startswith(AUTOGRAD_THREAD_NAME)]


def read_counters(process: psutil.Process) -> KernelCounters:
    main_thread = next(thread for thread in process.threads() if thread.id == process.pid)
    main_seconds = main_thread.user_time + main_thread.system_time
    helper_seconds = sum(process.cpu_times()[:4]) - main_seconds
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            helper_seconds += sum(child.cpu_times()[:4])
    gloo_wakeups = sum(_count_wakeups(path) for path, name in backend_threads(process.pid).items() if "runloop" in name)
    main_wakeups = _count_wakeups(Path(f"/proc/{process.pid}/task/{process.pid}"))
    autograd_wakeups = sum(map(_count_wakeups, _autograd_threads(process.pid)))
    return KernelCounters(main_seconds, main_wakeups, gloo_wakeups, helper_seconds, autograd_wakeups)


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


def waits_for_device(state: RankState, stack: list[Frame], increase: KernelCounters, base: Path) -> bool:
    """Return True if a rank may be waiting for its GPU. By default, CUDA uses a whole core for such a wait."""
    if not state.progress.accelerated or state.inside or is_polling(state.frame, base):
        return False
    return is_in_device_wait(stack) or increase.main_cpu_seconds / state.still_for > _MIN_MAIN_CPU_FRACTION


def _classify_in_one_line(
    state: RankState, snapshots: list[Snapshot], increase: KernelCounters, base: Path
) -> Activity:
    """Classify a rank that uses a GPU, and that was in the same line of the user's code in every snapshot."""
    if state.inside or not (increase.main_cpu_seconds or increase.main_wakeups):
        return Activity.IDLE
    if increase.autograd_wakeups:  # The main thread has run too, so this is not a hook that polls in one backward pass.
        return Activity.WORKING
    if have_variables_changed(snapshots):
        return Activity.WORKING if state.waits_for_device or state.call else Activity.WAKING
    stack = most_common_stack([snapshot.stack for snapshot in snapshots])
    usual = next(snapshot for snapshot in snapshots if snapshot.stack == stack)
    counts_backward_passes = bool(_autograd_threads(state.pid))
    return Activity.IDLE if would_show_an_iteration(usual, base, counts_backward_passes) else Activity.UNKNOWN


def classify_activity(state: RankState, snapshots: list[Snapshot], increase: KernelCounters, base: Path) -> Activity:
    """Classify a rank. `state` is from its most common stack, and `increase` is over `state.still_for` seconds."""
    if increase.gloo_wakeups >= _MIN_WAKEUPS:
        return Activity.WORKING
    stacks = [snapshot.stack for snapshot in snapshots]
    distinct_stacks = set(map(tuple, stacks))
    user_stacks = {tuple(user_frames(list(stack))) for stack in distinct_stacks}
    if all(any(is_polling(frame, base) for frame in stack) for stack in user_stacks):
        return Activity.IDLE
    changes_lines = len(user_stacks) > 1
    helpers_are_busy = increase.helper_cpu_seconds / state.still_for > _MIN_HELPER_CPU_FRACTION
    if state.progress.accelerated:  # A wait for the GPU uses the CPU, and so do the backend's threads.
        is_loading = state.inside == IN_DATALOADER and helpers_are_busy
        has_many_stacks = len(distinct_stacks) > _MAX_DISTINCT_STACKS_WHILE_WAITING
        if changes_lines or is_loading or has_many_stacks:
            return Activity.WORKING
        return _classify_in_one_line(state, snapshots, increase, base)
    if not is_waiting(state) and helpers_are_busy:
        return Activity.WORKING
    if state.inside or state.call == "new_group":  # These calls poll a store or a queue while they wait.
        return Activity.WORKING if changes_lines else Activity.IDLE
    if increase.main_cpu_seconds / state.still_for > _MIN_MAIN_CPU_FRACTION:
        return Activity.WORKING
    wakes_up = increase.main_wakeups >= _MIN_WAKEUPS and not _may_poll_in_library(most_common_stack(stacks), base)
    return Activity.WAKING if wakes_up or changes_lines else Activity.IDLE
