"""Ending a job whose ranks are blocked at the limit of --steps.

The job is killed, because an exception or an exit status would let the script, or its shell, go on as if training had
finished. So it must first be at a moment when it is not writing a file.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ddprepro.check.record.open_files import POLL_SECONDS, OpenFile, open_files, processes_under
from ddprepro.check.record.scratch import marked_processes
from ddprepro.check.record.stalls import is_alive
from ddprepro.probe.protocol import BLOCKED_MARK, ENDING_FILE, FLUSH_SIGNAL, FLUSHED_MARK, IDLE_MARK
from ddprepro.text import printable, some_of

# The job is ended when its open files have not changed for one of these times.
_QUIET_SECONDS = 1.0
_QUIET_SECONDS_WITH_THREADS = 10.0  # a thread of a rank may be between two files of a checkpoint
_QUIET_SECONDS_WITH_DATA = 20.0  # a data file is open, and its disk may be slow
_MOST_SECONDS_FOR_TEXT = 30.0  # a thread may add lines to a file for as long as the job lives
_MOST_SECONDS = 600.0
_SECONDS_BEFORE_A_NOTICE = 2.0
_SECONDS_TO_ANSWER = 3.0
_MOST_ROUNDS = 10


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _has_probe(process: psutil.Process) -> bool:
    """The probe catches FLUSH_SIGNAL, which would end any other process."""
    with contextlib.suppress(OSError):
        caught = Path(f"/proc/{process.pid}/status").read_bytes().partition(b"SigCgt:")[2].split()[0]
        return bool(int(caught, 16) >> (FLUSH_SIGNAL - 1) & 1)
    return False


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return False


def _may_finish_by_itself(process: psutil.Process, escort: int) -> bool:
    """Return True for a helper such as `tee`, `gzip` or Python's resource tracker, which exits when its input ends."""
    with contextlib.suppress(psutil.Error):
        if any("multiprocessing.resource_tracker" in word for word in process.cmdline()):
            return True
        is_subshell = process.exe() == psutil.Process(process.ppid()).exe()
        return not (process.ppid() == escort or is_subshell or _has_probe(process) or process.children())
    return False


class StepLimit:
    def __init__(self, escort: int, scratch: Path, notify: Callable[[str], None]) -> None:
        self._escort, self._scratch, self._notify = escort, scratch, notify
        self._started = self._changed_at = time.monotonic()
        self._files: set[OpenFile] = set()
        self._has_notified = False

    def _look(self, processes: list[psutil.Process]) -> set[OpenFile]:
        """Return the open files that a thread or a process may still be writing."""
        idle = marked_processes(self._scratch, IDLE_MARK)
        files = open_files([process for process in processes if process.pid not in idle], self._scratch)
        counts_others = time.monotonic() - self._started < _MOST_SECONDS_FOR_TEXT
        return {file for file in files if counts_others or file.is_data}

    def _quiet_seconds(self) -> float:
        if any(file.is_data for file in self._files):
            return _QUIET_SECONDS_WITH_DATA
        has_threads = marked_processes(self._scratch, BLOCKED_MARK) - marked_processes(self._scratch, IDLE_MARK)
        return _QUIET_SECONDS_WITH_THREADS if has_threads else _QUIET_SECONDS

    def _is_out_of_time(self) -> bool:
        return time.monotonic() - self._started > _MOST_SECONDS

    def _wait_for_writers(self, is_interrupted: Callable[[], bool]) -> None:
        while not (self._is_out_of_time() or is_interrupted()):
            files, now = self._look(processes_under(self._escort)), time.monotonic()
            if files != self._files:
                self._files, self._changed_at = files, now
            if now - self._changed_at >= self._quiet_seconds():
                return
            if not self._has_notified and now - self._started > _SECONDS_BEFORE_A_NOTICE:
                self._has_notified = True
                paths = sorted({printable(file.path) for file in files})
                what = f"finish writing {some_of(paths, 3)}" if paths else "finish what its threads may be saving"
                self._notify(f"ddprepro: --steps is reached; waiting for the job to {what}")
            time.sleep(POLL_SECONDS)

    def _ask_to_flush(self) -> set[int]:
        probed = list(filter(_has_probe, processes_under(self._escort)))
        _send(probed, FLUSH_SIGNAL)
        return {process.pid for process in probed}

    def _suspend(self) -> list[psutil.Process]:
        """Stop every process, so that none can open a file, or see that another has died."""
        suspended: list[psutil.Process] = []
        try:
            (self._scratch / ENDING_FILE).touch()
        except OSError:  # without the file, the escort would take the stop for Ctrl-Z
            return processes_under(self._escort)
        asked = self._ask_to_flush()
        _wait_until(lambda: not any(map(is_alive, asked - marked_processes(self._scratch, FLUSHED_MARK))))
        for _ in range(_MOST_ROUNDS):  # a process may start another one before it is stopped
            if not (new := [process for process in processes_under(self._escort) if process not in suspended]):
                break
            _send(new, signal.SIGSTOP)
            suspended += new
            _wait_until(lambda: not any(map(_is_running, processes_under(self._escort))))
        return suspended

    def _kill(self, processes: list[psutil.Process]) -> None:
        helpers = [process for process in processes if _may_finish_by_itself(process, self._escort)]
        _send([process for process in processes if process not in helpers], signal.SIGKILL)
        for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGKILL):
            _send(helpers, number)
            _wait_until(lambda: not any(is_alive(process.pid) for process in processes))

    def end_job(self, is_interrupted: Callable[[], bool]) -> list[str]:
        """Return the paths of the data files that were still open when the job was killed."""
        self._ask_to_flush()
        while True:
            self._wait_for_writers(is_interrupted)
            known = {(file.pid, file.path) for file in self._files}
            processes = self._suspend()
            has_new_file = any((file.pid, file.path) not in known for file in self._look(processes))
            if not has_new_file or self._is_out_of_time() or is_interrupted():
                break
            _send(processes, signal.SIGCONT)
            self._changed_at = time.monotonic()
        left_open = {file.path for file in open_files(processes, self._scratch) if file.is_data}
        self._kill(processes)
        return sorted(map(printable, filter(os.path.exists, left_open)))
