"""A background thread that publishes where a rank is, and for how long it has been idle there."""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import sys
import time
from typing import Callable

from . import background_threads, patch_table, stack_frames, work_waits
from .callbacks import Callbacks, call_safely
from .event_log import publish
from .library_frames import AUTOGRAD_FILES, PROBE_FOLDER, is_unnamed_thread
from .probe_state import probe_state
from .protocol import CHECK_OF_A_CASE, CHECK_VARIABLE, Progress, StackSnapshot

_INTERVAL_SECONDS = 0.2
# A snapshot takes a millisecond from a rank, and so from the other ranks too. A user's job should seldom pay that.
_INTERVAL_SECONDS_WHILE_ACTIVE = (
    _INTERVAL_SECONDS if os.environ.get(CHECK_VARIABLE) in (None, "", CHECK_OF_A_CASE) else 1.0
)
_MAX_GAP_SECONDS = 5.0  # After a longer gap between snapshots, as when the job was suspended, nothing is known.
# These two are shares of one core. A blocked thread uses no CPU at all, apart from a spurious wake-up.
_MAX_CPU_OF_IDLE_THREAD = 0.0025
_MAX_CPU_OF_IDLE_PROCESS = 0.1  # gloo's event loop wakes 100 times a second when idle. A transfer costs far more.


class _State:
    def __init__(self) -> None:
        self.rank = self.world_size = 0
        self.is_running = False
        self.lock = _thread.allocate_lock()  # It is held during a snapshot, and for good once the process exits.


_state = probe_state.section(_State)
on_snapshot: Callbacks[Callable[[Progress], None]] = Callbacks()  # each adds what it knows of the rank's progress


def start(rank: int, world_size: int) -> None:
    """Start taking snapshots of the calling thread."""
    _state.rank, _state.world_size = rank, world_size
    if not _state.is_running:
        _state.is_running = True
        atexit.register(_stop)
        thread = _thread.get_ident()
        arguments = thread, _thread.get_native_id(), time.pthread_getcpuclockid(thread)
        # A raw thread stays out of threading.enumerate(), whose threads the job may count or join.
        _thread.start_new_thread(call_safely, (_take_snapshots, *arguments))


def _stop() -> None:
    # A thread that is freeing torch's objects when the interpreter shuts down aborts the process.
    if _state.is_running:
        _state.is_running = False
        _state.lock.acquire(timeout=5)


def _is_asleep(native_id: int) -> bool:
    """Return False for a thread that is ready to run. On a loaded machine, it may get no CPU time for a while."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"S"
    except OSError:
        return False


def all_thread_stacks() -> dict[int, list[stack_frames.Position]]:
    # Python 3.11 can deadlock if a garbage collection starts inside _current_frames (python/cpython#106883).
    must_pause_gc = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if must_pause_gc:
        gc.disable()
    try:
        return {thread: stack_frames.stack_positions(frame) for thread, frame in sys._current_frames().items()}
    finally:
        if must_pause_gc:
            gc.enable()


class _AutogradThreadFinder:
    """Finds the thread that runs a rank's hooks and custom Functions while the rank waits in `backward()`.

    On an accelerator, torch runs a backward pass in a native thread, which has a stack only while it runs Python code.
    """

    def __init__(self) -> None:
        self._other_threads: set[int] = set()  # They had a stack while the rank was not in a backward pass.

    def find(self, stack: list[stack_frames.Position], others: dict[int, list[stack_frames.Position]]) -> int | None:
        files = [code.co_filename for code, _ in stack if not code.co_filename.startswith(PROBE_FOLDER)]
        if not (files and files[-1].endswith(AUTOGRAD_FILES)):
            self._other_threads = set(others)
            return None
        names = background_threads.thread_names()
        candidates = sorted(others.keys() - self._other_threads)
        return next((thread for thread in candidates if is_unnamed_thread(names.get(thread))), None)


def _take_snapshots(thread: int, native_id: int, cpu_clock: int) -> None:
    last_stack, last_thread_cpu, last_process_cpu = None, 0.0, 0.0
    same_stack_since = idle_since = alone_since = last_time = time.monotonic()
    interval, finder = _INTERVAL_SECONDS, _AutogradThreadFinder()
    while True:
        time.sleep(interval)
        with _state.lock:
            other_stacks = all_thread_stacks()
            del other_stacks[_thread.get_ident()]
            stack = other_stacks.pop(thread, None)
            if not stack:
                return
            if autograd_thread := finder.find(stack, other_stacks):
                stack += other_stacks.pop(autograd_thread)
            now = time.monotonic()
            thread_cpu, process_cpu = time.clock_gettime(cpu_clock), time.process_time() - time.thread_time()
            if stack != last_stack or now - last_time > _MAX_GAP_SECONDS:
                same_stack_since = now
            if (
                same_stack_since == now
                or thread_cpu - last_thread_cpu > _MAX_CPU_OF_IDLE_THREAD * interval
                or process_cpu - last_process_cpu > _MAX_CPU_OF_IDLE_PROCESS * interval
                or not _is_asleep(native_id)
            ):
                idle_since = now
            active_threads = background_threads.active_thread_names(other_stacks)
            if active_threads:
                alone_since = now
            progress = Progress()
            on_snapshot.notify(progress)
            interval = _INTERVAL_SECONDS_WHILE_ACTIVE if idle_since == now else _INTERVAL_SECONDS
            snapshot = StackSnapshot(
                os.getpid(),
                _state.rank,
                _state.world_size,
                frames=stack_frames.to_frames(stack),
                progress=progress,
                threads=active_threads,
                still_for=now - idle_since,
                here_for=now - same_stack_since,
                alone_for=now - alone_since,
                next_due=now + interval,
                in_work_wait=(autograd_thread or thread) in work_waits.waiting_threads,
            )
            publish("stack", snapshot)
            last_stack, last_thread_cpu, last_process_cpu, last_time = stack, thread_cpu, process_cpu, now


def install() -> None:
    patch_table.LOADER_GET_DATA.require(__name__)
