"""Starts the children of multiprocessing's "spawn" method without importing torch again.

Before a warm-started process runs any code of the case, it forks a server, which stays as clean as a new interpreter.
When multiprocessing would execute `python -c "...spawn_main(...)"`, the server forks a process that runs the same
command. The server forks twice and the intermediate process exits, so the new process is an orphan. The spawning
process is a subreaper at that moment and adopts it. Exit statuses and signals then work as for any other child.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import multiprocessing.spawn
import multiprocessing.util
import os
import re
import socket
import threading
import time
import traceback
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path
from typing import Any, NoReturn, Sequence

from . import emulate_python, process_tree

_MAX_DESCRIPTORS = 253  # Linux passes at most this many in one message (SCM_MAX_FD).
_GLIBC_SIGNALS = 0b11 << 31  # Signals 32 and 33. Under make, they are ignored until the first thread starts.
_STARTUP_VARIABLES = re.compile(r"(PYTHON|TORCH|PYTORCH|ATEN_|CUDA_|OMP_|MKL_|KMP_|OPENBLAS_|MALLOC_|LD_|LC_|LANG)")
_original_spawn = multiprocessing.util.spawnv_passfds


def _inherited_state() -> object:
    """Return the state that a normal child would inherit from this process, but that the fork server cannot pass on."""
    status = dict(line.split(":", 1) for line in Path("/proc/thread-self/status").read_text().splitlines())
    return (
        [status.get(name) for name in ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed")],
        [int(status[name], 16) & ~_GLIBC_SIGNALS for name in ("SigBlk", "SigIgn")],
        (os.getpgrp(), os.getsid(0), os.nice(0), Path("/proc/self/limits").read_text()),
        {name: value for name, value in os.environ.items() if _STARTUP_VARIABLES.match(name)},
    )


def _renumber_descriptors(received: list[int], numbers: list[int]) -> None:
    """Give the received file descriptors the numbers that they have in the spawning process."""
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(*received, *numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(copies, numbers):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _run_child(connection: socket.socket) -> NoReturn:
    """Read one request, fork again so that the spawning process adopts the new child, and run the child's command."""
    with connection, connection.makefile("rb") as reader:
        received = recvfds(connection, _MAX_DESCRIPTORS)
        request = json.loads(reader.readline())
        if os.fork():
            os._exit(0)
        while os.getppid() != request["parent"]:
            os.kill(request["parent"], 0)  # This raises if the spawning process has exited.
            time.sleep(0.002)
        connection.sendall(b"%d\n" % os.getpid())
    _renumber_descriptors(received, request["descriptors"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    install(close_in_server=[number for number in request["descriptors"] if number > 2])
    emulate_python.run(request["arguments"])


def _serve(requests: socket.socket) -> None:
    with contextlib.suppress(EOFError):
        while True:
            with socket.socket(fileno=recvfds(requests, 1)[0]) as connection:
                intermediate_pid = os.fork()
                if not intermediate_pid:
                    requests.close()
                    _run_child(connection)
            os.waitpid(intermediate_pid, 0)


def _request_child(requests: socket.socket, arguments: list[str], descriptors: list[int]) -> int:
    """Ask the fork server for a child that runs `python *arguments`, and return the child's pid."""
    request = {"arguments": arguments, "descriptors": descriptors, "parent": os.getpid()}
    client_end, server_end = socket.socketpair()
    with client_end, client_end.makefile("rb") as reader, process_tree.adopting_orphans():
        with server_end:
            sendfds(requests, [server_end.fileno()])
        sendfds(client_end, descriptors)
        client_end.sendall(json.dumps({**request, "cwd": os.getcwd(), "env": dict(os.environ)}).encode() + b"\n")
        return int(reader.readline())


def install(close_in_server: Sequence[int] = ()) -> None:
    """Start the fork server, and patch multiprocessing to use it.

    `close_in_server` lists the file descriptors that must not stay open after this process closes them.
    """
    requests, server_end = socket.socketpair()
    if not os.fork():
        try:
            for descriptor in (requests.detach(), *close_in_server):
                os.close(descriptor)
            _serve(server_end)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # A child that failed to start also exits here. Nothing reads the server's own status.
    server_end.close()
    owner_pid = os.getpid()
    initial_state = _inherited_state()
    lock = threading.Lock()
    standard = multiprocessing.spawn.get_command_line()

    def spawn(path: bytes, args: Any, passfds: Sequence[int]) -> int:
        """Start a child through the fork server if it would behave the same. Otherwise start it normally.

        The `-c` code, `args[-2]`, differs for each child, so it is not compared. If the fork server cannot be used,
        for example because a standard stream is closed, multiprocessing's own function handles that situation.
        """
        descriptors = sorted({0, 1, 2, *map(int, passfds)})
        is_standard_command = args[:-2] == standard[:-2] and args[-1] == standard[-1]
        if is_standard_command and os.getpid() == owner_pid and len(descriptors) <= _MAX_DESCRIPTORS:
            with contextlib.suppress(OSError, ValueError), lock:
                if _inherited_state() == initial_state:
                    return _request_child(requests, args[-3:], descriptors)
        return _original_spawn(path, args, passfds)

    multiprocessing.util.spawnv_passfds = spawn
