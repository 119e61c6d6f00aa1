"""Starts the children of multiprocessing's spawn with torch preloaded.

Before a warm process runs any code of the case, it forks a twin, which stays as clean as a new interpreter. Where spawn
would execute `python -c "...spawn_main(...)"`, the twin forks a process that runs that very command. That is orphaned
while the spawning process is a subreaper, and so becomes its true child: exit statuses and signals need no relay.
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

from . import process_tree, run_python

_MAX_DESCRIPTORS = 253  # in one message: SCM_MAX_FD
_GLIBC_SIGNALS = 0b11 << 31  # 32 and 33, which are ignored under make until the first thread starts
_READ_AT_START_UP = re.compile(r"(PYTHON|TORCH|PYTORCH|ATEN_|CUDA_|OMP_|MKL_|KMP_|OPENBLAS_|MALLOC_|LD_|LC_|LANG)")
_really_spawn = multiprocessing.util.spawnv_passfds


def _inheritance() -> object:
    """What a real child would take from this process, and a child of the twin cannot be given."""
    status = dict(line.split(":", 1) for line in Path("/proc/thread-self/status").read_text().splitlines())
    return (
        [status.get(name) for name in ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed")],
        [int(status[name], 16) & ~_GLIBC_SIGNALS for name in ("SigBlk", "SigIgn")],
        (os.getpgrp(), os.getsid(0), os.nice(0), Path("/proc/self/limits").read_text()),
        {name: value for name, value in os.environ.items() if _READ_AT_START_UP.match(name)},
    )


def _move_descriptors(received: list[int], numbers: list[int]) -> None:
    aside = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(*received, *numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(aside, numbers):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _become_child(line: socket.socket) -> NoReturn:
    with line, line.makefile("rb") as reader:
        received = recvfds(line, _MAX_DESCRIPTORS)
        order = json.loads(reader.readline())
        if os.fork():
            os._exit(0)
        while os.getppid() != order["parent"]:
            os.kill(order["parent"], 0)  # raises if there is no one left to adopt this process
            time.sleep(0.002)
        line.sendall(b"%d\n" % os.getpid())
    _move_descriptors(received, order["descriptors"])
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    install(not_for_the_twin=[number for number in order["descriptors"] if number > 2])
    run_python.run(order["arguments"])


def _serve(requests: socket.socket) -> None:
    with contextlib.suppress(EOFError):
        while True:
            with socket.socket(fileno=recvfds(requests, 1)[0]) as line:
                middle = os.fork()
                if not middle:
                    requests.close()
                    _become_child(line)
            os.waitpid(middle, 0)


def _ask(requests: socket.socket, arguments: list[str], descriptors: list[int]) -> int:
    order = {"arguments": arguments, "descriptors": descriptors, "parent": os.getpid()}
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as reader, process_tree.adopting_orphans():
        with theirs:
            sendfds(requests, [theirs.fileno()])
        sendfds(ours, descriptors)
        ours.sendall(json.dumps({**order, "cwd": os.getcwd(), "env": dict(os.environ)}).encode() + b"\n")
        return int(reader.readline())


def install(not_for_the_twin: Sequence[int] = ()) -> None:
    """The descriptors are those that must close when this process closes them."""
    requests, theirs = socket.socketpair()
    if not os.fork():
        try:
            for descriptor in (requests.detach(), *not_for_the_twin):
                os.close(descriptor)
            _serve(theirs)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # a child that went wrong comes this way too, and no one asks for the twin's own status
    theirs.close()
    owner, inheritance, one_at_a_time = os.getpid(), _inheritance(), threading.Lock()
    plain = multiprocessing.spawn.get_command_line()

    def spawn(path: bytes, args: Any, passfds: Sequence[int]) -> int:
        descriptors = sorted({0, 1, 2, *map(int, passfds)})
        is_plain_child = (args[:-2], args[-1]) == (plain[:-2], plain[-1])  # the code differs by its arguments
        if is_plain_child and os.getpid() == owner and len(descriptors) <= _MAX_DESCRIPTORS:
            # Whatever keeps the twin from it, such as a closed stream, the real start deals with in its own way.
            with contextlib.suppress(OSError, ValueError), one_at_a_time:
                if _inheritance() == inheritance:
                    return _ask(requests, args[-3:], descriptors)
        return _really_spawn(path, args, passfds)

    multiprocessing.util.spawnv_passfds = spawn
