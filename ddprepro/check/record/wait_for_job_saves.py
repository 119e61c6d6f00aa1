"""Waiting for a job to finish the files that it is writing, before ddprepro kills it.

A "helper" in this module is another thread of a rank, or a child process of a rank that is not a DataLoader worker.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ddprepro.check.record.job_processes import descendants, is_resource_tracker
from ddprepro.check.record.open_files import OpenFile, open_files
from ddprepro.check.record.scratch_and_sources import JobFiles
from ddprepro.probe.protocol import BLOCKED_MARK, IDLE_MARK, LOADER_WORKER_MARK
from ddprepro.text import join_with_limit, printable

POLL_SECONDS = 0.1
# The job is quiet when its open files and its processes have not changed for one of these times.
_QUIET_SECONDS = 1.0
_QUIET_SECONDS_WITH_HELPERS = 10.0  # A helper may be between two files of a checkpoint.
_QUIET_SECONDS_WITH_DATA = 20.0  # A data file is open, and its disk may be slow.
_QUIET_SECONDS_WHILE_RUNNING = 5.0  # The ranks are not blocked at the step limit.
# A helper may write logs or start programs for as long as the job runs. After this time, only data files count.
_MAX_SECONDS_FOR_HELPERS = 30.0
_MAX_SECONDS_AT_STEP_LIMIT = 600.0
_MAX_SECONDS_WHEN_URGENT = 30.0  # after a deadlock, --timeout or a signal
_MAX_OPENS_PER_FILE = 2  # A file that is opened more often is a status file, whose writer never finishes.
_SECONDS_BEFORE_NOTICE = 2.0


def wait_until(condition: Callable[[], bool], max_seconds: float, poll_seconds: float = POLL_SECONDS) -> None:
    """Poll until the condition is true or the time is up."""
    deadline = time.monotonic() + max_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(poll_seconds)


def _seconds_since_data_was_written(files: set[OpenFile]) -> float:
    return time.time() - max((file.modified_ns for file in files if file.is_data), default=0) / 1e9


def wait_for_saves(supervisor_pid: int, scratch: Path) -> None:
    """Wait, after a deadlock or --timeout, until no process of the job is in the middle of writing a data file."""

    def is_quiet() -> bool:
        files = open_files(descendants(supervisor_pid), scratch)
        return _seconds_since_data_was_written(files) > _QUIET_SECONDS_WHILE_RUNNING

    wait_until(is_quiet, _MAX_SECONDS_WHEN_URGENT)


@dataclass
class PendingWrites:
    """A tracker of what a job is still writing while its ranks are blocked at the limit of --steps."""

    supervisor_pid: int
    job_files: JobFiles
    notify: Callable[[str], None]
    is_interrupted: Callable[[], bool]
    _started_at: float = field(default_factory=time.monotonic)
    _changed_at: float = field(default_factory=time.monotonic)
    _deadline: float = field(default_factory=lambda: time.monotonic() + _MAX_SECONDS_AT_STEP_LIMIT)
    _files: set[OpenFile] = field(default_factory=set)
    _open_counts: Counter[str] = field(default_factory=Counter)
    _activity: object = None  # the files and processes at the last poll
    _has_notified: bool = False
    _has_named_files: bool = False

    def is_out_of_time(self) -> bool:
        if self.is_interrupted():
            self._deadline = min(self._deadline, time.monotonic() + _MAX_SECONDS_WHEN_URGENT)
        return time.monotonic() > self._deadline

    def _waits_for_helpers(self) -> bool:
        return time.monotonic() - self._started_at < _MAX_SECONDS_FOR_HELPERS and not self.is_interrupted()

    def _files_in_progress(self, processes: list[psutil.Process]) -> set[OpenFile]:
        """Return the open files that a thread or a process may still be writing."""
        idle_pids = self.job_files.marked_pids(IDLE_MARK)
        files = open_files([process for process in processes if process.pid not in idle_pids], self.job_files.scratch)
        return {file for file in files if file.is_data or self._waits_for_helpers()}

    def has_opened_new_file(self, processes: list[psutil.Process]) -> bool:
        """Return True if a file is open that was not open when `wait` returned."""
        known = {(file.pid, file.path) for file in self._files}
        return any((file.pid, file.path) not in known for file in self._files_in_progress(processes))

    def _has_helpers(self) -> bool:
        blocked, workers = map(self.job_files.marked_pids, (BLOCKED_MARK, LOADER_WORKER_MARK))
        if blocked - self.job_files.marked_pids(IDLE_MARK):
            return True
        children = (child for pid in blocked for child in descendants(pid))
        return any(child.pid not in workers and not is_resource_tracker(child) for child in children)

    def _poll(self) -> None:
        processes = descendants(self.supervisor_pid)
        previous_paths = {file.path for file in self._files}
        self._files = self._files_in_progress(processes)
        self._open_counts.update({file.path for file in self._files} - previous_paths)
        files = {file for file in self._files if self._open_counts[file.path] <= _MAX_OPENS_PER_FILE}
        activity = (files, set(processes) if self._waits_for_helpers() else None)
        if activity != self._activity:
            self._activity = activity
            self._changed_at = time.monotonic()

    def _is_quiet(self) -> bool:
        """Return True if nothing has changed for long enough.

        A status file does not count as activity. While one is open, its modification time is checked instead.
        """
        quiet_seconds = time.monotonic() - self._changed_at
        if data_files := {file for file in self._files if file.is_data}:
            if any(self._open_counts[file.path] > _MAX_OPENS_PER_FILE for file in data_files):
                quiet_seconds = min(quiet_seconds, _seconds_since_data_was_written(data_files))
            return quiet_seconds >= _QUIET_SECONDS_WITH_DATA
        has_helpers = self._waits_for_helpers() and self._has_helpers()
        return quiet_seconds >= (_QUIET_SECONDS_WITH_HELPERS if has_helpers else _QUIET_SECONDS)

    def _notify_if_due(self) -> None:
        """Tell the user about the wait. If no file is open at that time, name the files as soon as there are some."""
        if self._has_named_files or time.monotonic() - self._started_at < _SECONDS_BEFORE_NOTICE:
            return
        paths = sorted({printable(file.path) for file in self._files})
        if paths or not self._has_notified:
            self._has_notified, self._has_named_files = True, bool(paths)
            files = join_with_limit(paths, 3) if paths else "any files that its threads or subprocesses are saving"
            self.notify(f"ddprepro: The job has reached --steps. ddprepro waits until it has written {files}.")

    def wait(self) -> None:
        """Wait until the job is quiet or the time is up. Tell the user if that takes a while."""
        while not self.is_out_of_time():
            self._poll()
            if self._is_quiet():
                return
            self._notify_if_due()
            time.sleep(POLL_SECONDS)
