"""The server for warm starts. It imports torch once, then forks a case supervisor for each script to run.

Usage: warm_server SOCKET_FD [MODULE...]. The modules are imported along with torch. ddprepro requests a script by
sending a new control socket over SOCKET_FD.
"""

import contextlib
import functools
import importlib
import itertools
import os
import signal
import socket
import sys
from multiprocessing.reduction import recvfds
from pathlib import Path
from typing import Callable

from .. import import_without_gc, install
from . import case_supervisor, system_calls, warm_start

_MADV_COLLAPSE = 25
_SCRIPTS_BEFORE_HUGE_PAGES = 16  # The move costs about what it saves in this many scripts, so a short run omits it.


def _move_heap_to_huge_pages() -> None:
    """Make the page tables small. Each fork copies them and each exit frees them, at least four times for a script.

    Linux before 6.1 refuses the call, and the forks are then only slower.
    """
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        if permissions == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            with contextlib.suppress(OSError):
                system_calls.call("madvise", start, end - start, _MADV_COLLAPSE)


def main(run: Callable[..., None] = warm_start.run) -> None:
    """Serve requests. `run` starts a job in its own process."""
    requests = socket.socket(fileno=int(sys.argv[1]))
    modules = ["torch", *sys.argv[2:]]
    install.install()
    import_without_gc.install(modules)
    importlib.import_module("torch")
    for name in modules:
        # If a module is missing or broken, the script that imports it will report the error.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError):
        requests.sendall(b"ready")
        for scripts in itertools.count():
            control = socket.socket(fileno=recvfds(requests, 1)[0])
            if scripts == _SCRIPTS_BEFORE_HUGE_PAGES:
                _move_heap_to_huge_pages()
            if not os.fork():
                try:
                    requests.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    case_supervisor.supervise(control, functools.partial(run, preloaded=modules))
                finally:
                    os._exit(0)
            control.close()
    os._exit(0)


if __name__ == "__main__":
    main()
