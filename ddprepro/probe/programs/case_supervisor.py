"""The case supervisor, which runs one job and kills all of its processes when the job exits or the harness dies.

The supervisor is a subreaper, so even a grandchild that becomes a daemon stays its descendant. It reads the job from
its socket as one line of JSON, and replies with the exit status. Any further byte on the socket, or the end of the
stream, tells it to stop the job. The other end of the socket is in process/job.py.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from typing import Any, Callable, Dict

from . import process_tree

JobSpec = Dict[str, Any]
_SECONDS_BEFORE_SIGTERM = 0.3
_SECONDS_BEFORE_SIGKILL = 1.0


def _wait_for_exit(job_pid: int, control: socket.socket) -> int | None:
    """Return the exit status of the job's first process, or None if the supervisor is told to stop before it exits."""
    wakeup = process_tree.open_wakeup_pipe(signal.SIGCHLD, signal.SIGTERM)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == job_pid:
            return process_tree.returncode_of(status)
        if not pid:
            ready = select.select([control.fileno(), wakeup], [], [])[0]
            if control.fileno() in ready or signal.SIGTERM in os.read(wakeup, 256):
                return None


def _set_up_process(job: JobSpec) -> None:
    """Give this process the working directory, the environment and the standard streams of the job."""
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    for descriptor, path in enumerate(job["streams"]):
        if path:
            opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if descriptor else os.O_RDONLY, 0o644)
            os.dup2(opened, descriptor)
            os.close(opened)


def exec_command(job: JobSpec) -> None:
    """Replace this process with the job's command."""
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execvp(job["command"][0], job["command"])
    except OSError as error:
        print(f"cannot run {job['command'][0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def supervise(control: socket.socket, run: Callable[[JobSpec], None]) -> None:
    """Read a job from the socket, call `run` in a child process, report its exit status, and kill what is left."""
    with control.makefile("rb", buffering=0) as reader:
        line = reader.readline()
    if not line.endswith(b"\n"):
        return
    job = json.loads(line)
    os.setsid()
    process_tree.adopt_orphans()
    job_pid = os.fork()
    if not job_pid:
        try:
            control.close()
            _set_up_process(job)
            run(job)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signum, signal.SIG_IGN)
    returncode = _wait_for_exit(job_pid, control)
    harness_is_gone = False
    try:
        control.sendall(json.dumps(returncode).encode() + b"\n")
    except OSError:
        harness_is_gone = True
    if job.get("sandbox"):  # Its files will be thrown away, so it has nothing to save or to clean up.
        process_tree.kill_all()
    elif returncode is None or not process_tree.all_exit_within(_SECONDS_BEFORE_SIGTERM):
        process_tree.signal_all(signal.SIGTERM)
        if not process_tree.all_exit_within(_SECONDS_BEFORE_SIGKILL):
            process_tree.kill_all()
    if harness_is_gone and job["scratch"]:
        shutil.rmtree(job["scratch"], ignore_errors=True)


def main() -> None:
    supervise(socket.socket(fileno=int(sys.argv[1])), exec_command)
