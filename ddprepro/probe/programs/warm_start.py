"""Emulates the launchers (`python`, `torchrun` and a notebook) in a fork of a server that has imported torch."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import NoReturn

from .. import event_log, import_without_gc
from ..protocol import FOLDER_VARIABLE, ChildExited
from . import case_supervisor, emulate_python, private_shm, spawn_forkserver
from .process_tree import returncode_of, send_signal


def _torchrun_variables(rank: int, world_size: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def emulate_torchrun(arguments: list[str], world_size: int) -> NoReturn:
    """Fork the ranks and host their TCPStore. When one rank fails, send SIGTERM to the others, as torchrun does.

    The store starts threads, so it is created after the forks. The ranks block on a pipe until it exists.
    """
    event_log.record_into(os.environ[FOLDER_VARIABLE])
    read_end, write_end = os.pipe()
    running_pids = set()
    for rank in range(world_size):
        os.environ.update(_torchrun_variables(rank, world_size))
        pid = os.fork()
        if not pid:
            os.setsid()
            os.close(write_end)
            os.read(read_end, 1)
            os.close(read_end)
            emulate_python.run(arguments)
        running_pids.add(pid)
    dist = sys.modules["torch.distributed"]
    _store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 1, True, wait_for_workers=False)
    os.close(write_end)
    failed = False
    while running_pids:
        pid, status = os.wait()
        running_pids.discard(pid)
        event_log.emit(ChildExited(pid, returncode_of(status)))
        if status and not failed:
            failed = True
            for survivor_pid in running_pids:
                send_signal(-survivor_pid, signal.SIGTERM)  # A negative id means the rank and its children.
    os._exit(int(failed))


def _fork_notebook_kernel(job: case_supervisor.JobSpec) -> list[str]:
    """Fork the Jupyter kernel's process, and return the kernel's Python arguments in the child.

    The parent executes the program that drives the notebook. That program does not start a kernel itself: it sends
    the kernel's command line and environment variables to the child.
    """
    read_end, write_end = os.pipe()
    kernel_pid = os.fork()
    if kernel_pid:
        os.set_inheritable(write_end, True)
        os.environ["DDPREPRO_FORKED_KERNEL"] = f"{kernel_pid} {write_end}"
        case_supervisor.exec_command(job)
    os.setsid()
    os.close(write_end)
    with open(read_end) as file:
        command, variables = json.load(file)
    os.environ.update(variables)
    return list(command[1:])


def run(job: case_supervisor.JobSpec, preloaded: list[str]) -> None:
    """Run the job's script as its launcher would. `preloaded` names the modules that the server has imported."""
    os.environ[import_without_gc.VARIABLE] = " ".join(preloaded)
    arguments = _fork_notebook_kernel(job) if job["launcher"] == "notebook" else job["arguments"]
    if job["shm_size"]:
        private_shm.mount(job["shm_size"])
    if job["launcher"] == "torchrun":
        emulate_torchrun(arguments, job["ranks"])
    spawn_forkserver.install()
    emulate_python.run(arguments)
