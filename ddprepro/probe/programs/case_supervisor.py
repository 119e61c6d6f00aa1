"""Runs one job, and ends every process that the job started when it exits or when the harness goes away.

The keeper is a subreaper, so even a daemonised grandchild stays its descendant. Over its socket it reads the job as one
line, answers with the exit status, and takes any further byte, or the end of the stream, as the order to stop.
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

Job = Dict[str, Any]
_SECONDS_TO_LEAVE = 0.3
_SECONDS_AFTER_SIGTERM = 1.0


def _wait(root: int, control: socket.socket) -> int | None:
    """The root's exit status, or None if told to stop first."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == root:
            return process_tree.returncode_of(status)
        if not pid:
            ready = select.select([control.fileno(), woken], [], [])[0]
            if control.fileno() in ready or signal.SIGTERM in os.read(woken, 256):
                return None


def _enter(job: Job) -> None:
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    for descriptor, path in enumerate(job["streams"]):
        if path:
            opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if descriptor else os.O_RDONLY, 0o644)
            os.dup2(opened, descriptor)
            os.close(opened)


def execute(job: Job) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(job["command"][0], job["command"])
    except OSError as error:
        print(f"cannot run {job['command'][0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def keep(control: socket.socket, run: Callable[[Job], None]) -> None:
    with control.makefile("rb", buffering=0) as reader:
        line = reader.readline()
    if not line.endswith(b"\n"):
        return
    job = json.loads(line)
    os.setsid()
    process_tree.adopt_orphans()
    root = os.fork()
    if not root:
        try:
            control.close()
            _enter(job)
            run(job)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    returncode = _wait(root, control)
    harness_is_gone = False
    try:
        control.sendall(json.dumps(returncode).encode() + b"\n")
    except OSError:
        harness_is_gone = True
    if returncode is None or not process_tree.gone_within(_SECONDS_TO_LEAVE):
        process_tree.signal_all(signal.SIGTERM)
        if not process_tree.gone_within(_SECONDS_AFTER_SIGTERM):
            process_tree.kill_all()
    if harness_is_gone and job["scratch"]:
        shutil.rmtree(job["scratch"], ignore_errors=True)


def main() -> None:
    keep(socket.socket(fileno=int(sys.argv[1])), execute)
