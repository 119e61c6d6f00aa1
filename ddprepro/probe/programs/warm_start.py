"""What `python script`, `torchrun script` and a notebook do, in a fork of the preloaded server."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from typing import NoReturn

from .. import event_log, import_without_gc
from ..protocol import FOLDER_VARIABLE, ChildExited
from . import case_supervisor, private_shm, run_python, spawn_forkserver
from .process_tree import returncode_of


def _rank_environment(rank: int, ranks: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _run_ranks(script: str, ranks: int) -> NoReturn:
    event_log.record_into(os.environ[FOLDER_VARIABLE])
    # The store has threads, so it starts after the forks; the ranks wait for it at this gate.
    gate, opener = os.pipe()
    running = set()
    for rank in range(ranks):
        os.environ.update(_rank_environment(rank, ranks))
        pid = os.fork()
        if not pid:
            os.setsid()
            os.close(opener)
            os.read(gate, 1)
            os.close(gate)
            run_python.run([script])
        running.add(pid)
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    _store = sys.modules["torch.distributed"].TCPStore(address, port, 1, True, wait_for_workers=False)
    os.close(opener)
    failed = False
    while running:
        pid, status = os.wait()
        running.discard(pid)
        event_log.emit(ChildExited(pid, returncode_of(status)))
        if status and not failed:
            failed = True
            for survivor in running:
                with contextlib.suppress(OSError):
                    os.killpg(survivor, signal.SIGTERM)
    os._exit(int(failed))


def _wait_to_be_the_kernel(job: case_supervisor.Job) -> list[str]:
    """Forks. The parent becomes the notebook's driver, which tells the child how it would have started a kernel."""
    orders, sender = os.pipe()
    kernel = os.fork()
    if kernel:
        os.set_inheritable(sender, True)
        os.environ["DDPREPRO_FORKED_KERNEL"] = f"{kernel} {sender}"
        case_supervisor.execute(job)
    os.setsid()
    os.close(sender)
    with open(orders) as file:
        command, variables = json.load(file)
    os.environ.update(variables)
    return list(command[1:])


def run(job: case_supervisor.Job, preloaded: list[str]) -> None:
    os.environ[import_without_gc.VARIABLE] = " ".join(preloaded)
    arguments = _wait_to_be_the_kernel(job) if job["launcher"] == "notebook" else [job["script"]]
    if job["shm_size"]:
        private_shm.enter(job["shm_size"])
    if job["launcher"] == "torchrun":
        _run_ranks(job["script"], job["ranks"])
    spawn_forkserver.install()
    run_python.run(arguments)
