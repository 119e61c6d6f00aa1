"""Waiting until a job whose ranks are blocked at the limit of --steps has finished what it was saving."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from ddprepro.check.record.open_files import POLL_SECONDS, OpenFile, open_files, processes_under
from ddprepro.check.record.scratch_folder import marked_processes
from ddprepro.probe.protocol import BLOCKED_MARK, IDLE_MARK, LOADER_WORKER_MARK
from ddprepro.text import printable, some_of

# The wait ends when the job's open files and its processes have not changed for one of these times.
_QUIET_SECONDS = 1.0
_QUIET_SECONDS_WITH_HELPERS = 10.0  # a thread or a child of a rank may be between two files of a checkpoint
_QUIET_SECONDS_WITH_DATA = 20.0  # a data file is open, and its disk may be slow
# A helper may log or start programs for as long as the job lives. After this time, only data files count.
_MAX_SECONDS_FOR_HELPERS = 30.0
_MAX_SECONDS = 600.0
_MAX_SECONDS_WHEN_INTERRUPTED = 30.0
_MAX_OPENINGS = 2  # a file that is written more often than this is a status file, and its writer never finishes
_SECONDS_BEFORE_A_NOTICE = 2.0


def is_resource_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    return False


class Writers:
    def __init__(
        self, escort: int, scratch: Path, notify: Callable[[str], None], is_interrupted: Callable[[], bool]
    ) -> None:
        self._escort, self._scratch, self._notify, self._is_interrupted = escort, scratch, notify, is_interrupted
        self._started = self._changed_at = time.monotonic()
        self._deadline = self._started + _MAX_SECONDS
        self._files: set[OpenFile] = set()
        self._openings: Counter[str] = Counter()
        self._activity: object = None
        self._has_notified = False

    @property
    def is_out_of_time(self) -> bool:
        if self._is_interrupted():
            self._deadline = min(self._deadline, time.monotonic() + _MAX_SECONDS_WHEN_INTERRUPTED)
        return time.monotonic() > self._deadline

    @property
    def _waits_for_helpers(self) -> bool:
        return time.monotonic() - self._started < _MAX_SECONDS_FOR_HELPERS and not self._is_interrupted()

    def _read_files(self, processes: list[psutil.Process]) -> set[OpenFile]:
        """Return the open files that a thread or a process may still be writing."""
        idle = marked_processes(self._scratch, IDLE_MARK)
        files = open_files([process for process in processes if process.pid not in idle], self._scratch)
        return {file for file in files if file.is_data or self._waits_for_helpers}

    def has_opened_a_file(self, processes: list[psutil.Process]) -> bool:
        """Return True if a file is open that was not open when `wait` returned."""
        known = {(file.pid, file.path) for file in self._files}
        return any((file.pid, file.path) not in known for file in self._read_files(processes))

    def _has_helpers(self) -> bool:
        blocked, workers = (marked_processes(self._scratch, mark) for mark in (BLOCKED_MARK, LOADER_WORKER_MARK))
        if blocked - marked_processes(self._scratch, IDLE_MARK):
            return True
        children = (child for pid in blocked for child in processes_under(pid))
        return any(child.pid not in workers and not is_resource_tracker(child) for child in children)

    def _look(self) -> None:
        processes, earlier = processes_under(self._escort), {file.path for file in self._files}
        self._files = self._read_files(processes)
        self._openings.update({file.path for file in self._files} - earlier)
        files = {file for file in self._files if self._openings[file.path] <= _MAX_OPENINGS}
        activity = files, set(processes) if self._waits_for_helpers else None
        if activity != self._activity:
            self._activity, self._changed_at = activity, time.monotonic()

    def _is_quiet(self) -> bool:
        data = [file for file in self._files if file.is_data]
        if data:
            # The time of a change also counts, since a file that is written again and again is no activity.
            unchanged_for = time.time() - max(file.modified_ns for file in data) / 1e9
            is_periodic = any(self._openings[file.path] > _MAX_OPENINGS for file in data)
            if is_periodic and unchanged_for < _QUIET_SECONDS_WITH_DATA:
                return False
            needed = _QUIET_SECONDS_WITH_DATA
        else:
            needed = _QUIET_SECONDS_WITH_HELPERS if self._waits_for_helpers and self._has_helpers() else _QUIET_SECONDS
        return time.monotonic() - self._changed_at >= needed

    def wait(self) -> None:
        while not self.is_out_of_time:
            self._look()
            if self._is_quiet():
                return
            if not self._has_notified and time.monotonic() - self._started > _SECONDS_BEFORE_A_NOTICE:
                self._has_notified = True
                paths = sorted({printable(file.path) for file in self._files})
                what = f"writing {some_of(paths, 3)}" if paths else "what its threads or subprocesses may be saving"
                self._notify(f"ddprepro: --steps is reached; waiting for the job to finish {what}")
            time.sleep(POLL_SECONDS)
