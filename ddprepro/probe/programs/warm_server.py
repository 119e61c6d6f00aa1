"""The server for warm starts. It imports torch once, then forks a case supervisor for each script to run.

Usage: warm_server SOCKET_FD [MODULE...]. The modules are imported along with torch. ddprepro requests a script by
sending a new control socket over SOCKET_FD.
"""

import contextlib
import functools
import importlib
import os
import signal
import socket
import sys
from multiprocessing.reduction import recvfds

from .. import import_without_gc, install
from . import case_supervisor, warm_start


def main() -> None:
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
        while True:
            control = socket.socket(fileno=recvfds(requests, 1)[0])
            if not os.fork():
                try:
                    requests.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    case_supervisor.supervise(control, functools.partial(warm_start.run, preloaded=modules))
                finally:
                    os._exit(0)
            control.close()
    os._exit(0)


if __name__ == "__main__":
    main()
