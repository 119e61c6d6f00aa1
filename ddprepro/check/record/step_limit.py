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

from ddprepro.check.record.open_files import POLL_SECONDS, open_files, processes_under
from ddprepro.check.record.pending_writes import Writers, is_resource_tracker
from ddprepro.check.record.scratch_folder import marked_processes
from ddprepro.check.record.stall_detector import is_alive
from ddprepro.probe.protocol import ENDING_FILE, FLUSH_SIGNAL, FLUSHED_MARK
from ddprepro.text import printable

_SECONDS_TO_ANSWER = 3.0
_MAX_ROUNDS = 10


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
        if is_resource_tracker(process):
            return True
        is_subshell = process.exe() == psutil.Process(process.ppid()).exe()
        return not (process.ppid() == escort or is_subshell or _has_probe(process) or process.children())
    return False


def _ask_to_flush(escort: int) -> set[int]:
    probed = list(filter(_has_probe, processes_under(escort)))
    _send(probed, FLUSH_SIGNAL)
    return {process.pid for process in probed}


def _suspend(escort: int, scratch: Path) -> list[psutil.Process]:
    """Stop every process, so that none can open a file, or see that another has died."""
    suspended: list[psutil.Process] = []
    try:
        (scratch / ENDING_FILE).touch()
    except OSError:  # without the file, the escort would take the stop for Ctrl-Z
        return processes_under(escort)
    asked = _ask_to_flush(escort)
    _wait_until(lambda: not any(map(is_alive, asked - marked_processes(scratch, FLUSHED_MARK))))
    for _ in range(_MAX_ROUNDS):  # a process may start another one before it is stopped
        if not (new := [process for process in processes_under(escort) if process not in suspended]):
            break
        _send(new, signal.SIGSTOP)
        suspended += new
        _wait_until(lambda: not any(map(_is_running, processes_under(escort))))
    return suspended


def _kill(processes: list[psutil.Process], escort: int) -> None:
    helpers = [process for process in processes if _may_finish_by_itself(process, escort)]
    _send([process for process in processes if process not in helpers], signal.SIGKILL)
    for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGKILL):
        _send(helpers, number)
        _wait_until(lambda: not any(is_alive(process.pid) for process in processes))


def end_at_step_limit(
    escort: int, scratch: Path, notify: Callable[[str], None], is_interrupted: Callable[[], bool]
) -> list[str]:
    """Return the paths of the data files that were still open when the job was killed."""
    _ask_to_flush(escort)
    writers = Writers(escort, scratch, notify, is_interrupted)
    while True:
        writers.wait()
        processes = _suspend(escort, scratch)
        if writers.is_out_of_time or not writers.has_opened_a_file(processes):
            break
        _send(processes, signal.SIGCONT)
        time.sleep(POLL_SECONDS)
    left_open = {file.path for file in open_files(processes, scratch) if file.is_data}
    _kill(processes, escort)
    return sorted(map(printable, filter(os.path.exists, left_open)))
