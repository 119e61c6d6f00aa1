"""Runs a command so that it cannot change the user's files. The harness's side of this is process/sandbox.py."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
import threading
from typing import Any

from ..protocol import FOLDER_VARIABLE
from . import isolation, overlay_root, process_tree
from .command_supervisor import exec_command
from .write_guard import WriteGuard


def _enter_write_guard(journal: str, shared: list[str]) -> None:
    """Fork, and return only in the child. The parent answers the guard's notifications, and exits as the child does."""
    guard = WriteGuard(open(journal, "r+b", buffering=0), shared)  # noqa: SIM115
    pid = os.fork()
    if not pid:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=guard.serve, daemon=True).start()
    returncode = process_tree.returncode_of(os.waitpid(pid, 0)[1])
    if returncode < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    os._exit(returncode)


def enter(
    command: list[str], changes: str, mounts: str | None, shared: list[str], isolated: bool, private_network: bool
) -> None:
    """Confine this process, which must have only one thread. Exit if the kernel does not allow that.

    Without `mounts`, `changes` is the journal of the write guard. An `isolated` process cannot signal others.
    """
    shared = [*shared, *filter(None, [os.environ.get(FOLDER_VARIABLE)])]
    try:
        if mounts:
            named = [os.path.dirname(word.rpartition("=")[2]) for word in command]
            job_folders = [".", os.path.expanduser("~"), tempfile.gettempdir(), "/tmp", "/var/tmp", *named]
            overlay_root.enter(changes, mounts, shared, job_folders)
        if private_network:
            isolation.enter_private_network()
        if not mounts:
            _enter_write_guard(changes, shared)
        if isolated:
            isolation.protect_other_processes()
    except OSError as error:
        print(f"ddprepro: cannot protect your files: {error.strerror or error}", file=sys.stderr, flush=True)
        os._exit(1)


def main(**settings: Any) -> None:
    """Run the command in `sys.argv[1:]`."""
    enter(sys.argv[1:], **settings)
    exec_command(sys.argv[1:], [], [])
