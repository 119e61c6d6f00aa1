"""Finding the ranks of a job that is running on this node, starting from any of its processes."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ddprepro.check.record.job_processes import descendants
from ddprepro.check.record.tcp_connections import read_connections
from ddprepro.errors import UsageError

# The variables for the rank and the world size that torchrun, Open MPI, MPICH and Slurm set.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_JOB_ID_NAMES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
_BACKEND_THREAD_NAME = re.compile(r"gloo|nccl", re.IGNORECASE)
_PYTHON_BINARY = re.compile(r"/(lib)?python[\d.]*\w?(\.so[\d.]*)?( \(deleted\))?$", re.MULTILINE)
_HELPER_PROGRAMS = ("resource_tracker", "compile_worker")


@dataclass(frozen=True)
class LocalRanks:
    """The ranks of a job that run on this node."""

    processes: dict[int, psutil.Process]  # by rank
    world_size: int
    are_numbered: bool  # False if the real ranks are unknown, and the keys are only the order of starting


def thread_names(pid: int) -> dict[Path, str]:
    """Return the /proc folder and the native name of each thread of a process."""
    names = {}
    for path in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names[path.parent] = path.read_text(errors="replace")
    return names


def backend_threads(pid: int) -> dict[Path, str]:
    """Return the /proc folder and the name of each gloo or NCCL thread. A process has some once it joins a group."""
    return {folder: name for folder, name in thread_names(pid).items() if _BACKEND_THREAD_NAME.search(name)}


def _rank_and_world_size(process: psutil.Process) -> tuple[int, int] | None:
    """Read the rank and the world size from the environment that the process started with, not its current one."""
    variables = process.environ()
    for rank, world_size in _RANK_VARIABLES:
        if variables.get(rank, "").isdecimal() and variables.get(world_size, "").isdecimal():
            return int(variables[rank]), int(variables[world_size])
    return None


def _job_key(process: psutil.Process) -> tuple[object, ...]:
    """Return what the ranks of one job have in common: the world size, the network namespace and the job's ids."""
    _, world_size = _rank_and_world_size(process) or (None, None)
    return world_size, os.readlink(f"/proc/{process.pid}/ns/net"), *map(process.environ().get, _JOB_ID_NAMES)


def python_processes(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return the Python processes, oldest first, without ddprepro, known helpers, and those of other users."""
    start_times = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, PermissionError, FileNotFoundError, ProcessLookupError):
            is_python = _PYTHON_BINARY.search(Path(f"/proc/{process.pid}/maps").read_text(errors="replace"))
            is_helper = any(program in word for word in process.cmdline() for program in _HELPER_PROGRAMS)
            if is_python and not is_helper and process.pid != os.getpid():
                start_times[process] = process.create_time()
    return sorted(start_times, key=lambda process: (start_times[process], process.pid))


def _by_rank(processes: list[psutil.Process]) -> dict[int, psutil.Process]:
    """Return one process for each rank that the environment variables name.

    A rank's workers and wrapper scripts have its variables too, so a process that has backend threads is preferred.
    """
    ranks: dict[int, psutil.Process] = {}
    for process in sorted(processes, key=lambda process: not backend_threads(process.pid)):
        with contextlib.suppress(psutil.Error):
            if numbers := _rank_and_world_size(process):
                ranks.setdefault(numbers[0], process)
    return ranks


def rank_pids_under(pid: int) -> dict[int, int]:
    """Return the process id of each rank among the descendants of a process."""
    return {rank: process.pid for rank, process in _by_rank(python_processes(descendants(pid))).items()}


def _was_spawned_by(process: psutil.Process, parent: psutil.Process) -> bool:
    """Return True if a Python parent started the process with multiprocessing, or as Lightning's rank 0 does."""
    words = process.cmdline()
    got_local_rank = "LOCAL_RANK" in process.environ() and "LOCAL_RANK" not in parent.environ()
    by_lightning = got_local_rank and not _rank_and_world_size(process)
    by_multiprocessing = words == parent.cmdline() or any("from multiprocessing." in word for word in words)
    return bool(python_processes([parent])) and (by_multiprocessing or by_lightning)


def _root_process(process: psutil.Process) -> psutil.Process:
    with contextlib.suppress(psutil.AccessDenied):
        while (parent := process.parent()) and _was_spawned_by(process, parent):
            process = parent
    return process


def _processes_of_same_job(rank: psutil.Process) -> list[psutil.Process]:
    """Return the processes with the same job key. If no variable names the job, they must also have the same parent."""
    key = _job_key(rank)
    has_job_variables = any(key[2:])
    peers = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _job_key(process) == key and (has_job_variables or process.ppid() == rank.ppid()):
                peers.append(process)
    return python_processes(peers)


def _connected_ranks(rank: psutil.Process) -> list[psutil.Process]:
    """Return a rank and the ranks that it has TCP connections to. Ranks started by hand have nothing else in common."""
    candidates = python_processes(process for process in psutil.process_iter() if backend_threads(process.pid))
    endpoints: dict[int, set[tuple[str, str]]] = {}
    for process in candidates:
        with contextlib.suppress(OSError, psutil.Error):
            endpoints[process.pid] = {(tcp.local, tcp.remote) for tcp in read_connections({0: process.pid})}
    peer_endpoints = {(remote, local) for local, remote in endpoints.get(rank.pid, ())}
    return [process for process in candidates if process == rank or peer_endpoints & endpoints.get(process.pid, set())]


def find_ranks(target: psutil.Process) -> LocalRanks:
    """Find the ranks of the job that `target` belongs to. It may be the launcher or any rank."""
    root = _root_process(target)
    pythons = python_processes([root, *root.children(recursive=True)])
    if not pythons:
        raise UsageError(f"process {target.pid} ({target.name()}) is not Python, and has started no Python process")
    initialized = [process for process in pythons if backend_threads(process.pid)]
    # RANK is preferred, because Slurm numbers the launcher of each node, and its children inherit that number.
    with_rank = [process for process in pythons if "RANK" in process.environ()]
    if len({_job_key(process) for process in with_rank}) > 1 and root not in with_rank:
        raise UsageError(f"process {target.pid} has started several jobs; give the id of a process in one of them")
    numbered = _by_rank(with_rank) or _by_rank(pythons)
    if numbered and len(initialized) <= len(numbered):
        first = numbered[min(numbered)]
        _, world_size = _rank_and_world_size(first) or (0, 0)
        return LocalRanks(_by_rank(_processes_of_same_job(first)) or numbered, world_size, are_numbered=True)
    children = [process for process in pythons if process.ppid() == root.pid]
    spawned = [child for child in children if root not in initialized and "spawn_main" in " ".join(child.cmdline())]
    ranks = sorted({*initialized, *spawned}, key=pythons.index) or children or pythons[:1]
    if len(initialized) == 1 and ranks == initialized:
        ranks = _connected_ranks(initialized[0])
    return LocalRanks(dict(enumerate(ranks)), len(ranks), are_numbered=len(ranks) == 1 and not initialized)
