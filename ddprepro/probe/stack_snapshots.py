"""Samples where a rank is, and for how long it has been motionless there."""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import sys
import time
from types import CodeType
from typing import Callable

from . import background_threads
from . import stack_frames
from . import work_waits
from .event_log import publish
from .patching import notify
from .protocol import CHECK_VARIABLE
from .protocol import Progress
from .protocol import StackSnapshot
from .topics import Topic

TOPIC = Topic.STACKS
_INTERVAL = 0.2
# A sample takes a millisecond from a rank and so from its peers, which a user's job should seldom pay.
_INTERVAL_WHILE_MOVING = 1.0 if os.environ.get(CHECK_VARIABLE) else _INTERVAL
_LONGEST_GAP = 5.0  # between samples; after a longer one, as when the job was suspended, nothing is known
# A blocked thread uses no CPU at all; the allowance covers a spurious wake-up.
_THREAD_ALLOWANCE = 0.0025  # of one core
# gloo's event loop wakes 100 times a second even when nothing moves; a transfer costs far more.
_PROCESS_ALLOWANCE = 0.1
_sampling_pid = 0
_turn = _thread.allocate_lock()  # held during a sample, and for good from exit on
_identity: dict[str, int] = {}
# Each adds what it knows of the rank's progress to a sample.
progress_reporters: list[Callable[[Progress], None]] = []


def start_sampling(rank: int, world_size: int) -> None:
    global _sampling_pid, _turn
    _identity.update(pid=os.getpid(), rank=rank, world_size=world_size)
    if _sampling_pid != os.getpid():
        _sampling_pid, _turn = os.getpid(), _thread.allocate_lock()
        atexit.register(_stop_sampling)
        thread = _thread.get_ident()
        # A raw thread stays out of threading.enumerate(), which the program may count or join.
        _thread.start_new_thread(notify, (_sample, thread, _thread.get_native_id(), time.pthread_getcpuclockid(thread)))


def _is_asleep(native_id: int) -> bool:
    """False for a thread that wants a CPU, which on a loaded machine may use none for a while."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"S"
    except OSError:
        return False


def all_threads() -> dict[int, list[tuple[CodeType, int]]]:
    # Python 3.11 can deadlock if a collection starts inside _current_frames (python/cpython#106883).
    must_pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        return {thread: stack_frames.positions_of(frame) for thread, frame in sys._current_frames().items()}
    finally:
        if must_pause:
            gc.enable()


def _stop_sampling() -> None:
    # A thread that is freeing torch's objects when the interpreter shuts down aborts the process.
    if _sampling_pid == os.getpid():
        _turn.acquire(timeout=5)


def _sample(thread: int, native_id: int, clock: int) -> None:
    last_stack, last_thread_cpu, last_process_cpu = None, 0.0, 0.0
    arrived = still_since = alone_since = last_time = time.monotonic()
    interval = _INTERVAL
    while True:
        time.sleep(interval)
        with _turn:
            others = all_threads()
            del others[_thread.get_ident()]
            stack = others.pop(thread, None)
            if not stack:
                return
            now = time.monotonic()
            thread_cpu, process_cpu = time.clock_gettime(clock), time.process_time() - time.thread_time()
            if stack != last_stack or now - last_time > _LONGEST_GAP:
                arrived = now
            if (
                arrived == now
                or thread_cpu - last_thread_cpu > _THREAD_ALLOWANCE * interval
                or process_cpu - last_process_cpu > _PROCESS_ALLOWANCE * interval
                or not _is_asleep(native_id)
            ):
                still_since = now
            company = background_threads.that_could_call(others)
            if company:
                alone_since = now
            progress = Progress()
            for reporter in progress_reporters:
                notify(reporter, progress)
            interval = _INTERVAL_WHILE_MOVING if still_since == now else _INTERVAL
            sample = StackSnapshot(
                **_identity,
                frames=stack_frames.describe(stack),
                progress=progress,
                threads=company,
                still_for=now - still_since,
                here_for=now - arrived,
                alone_for=now - alone_since,
                next_due=now + interval,
                in_work_wait=thread in work_waits.waiting_threads,
            )
            publish("stack", sample)
            last_stack, last_thread_cpu, last_process_cpu, last_time = stack, thread_cpu, process_cpu, now
