"""Finding the ranks of a job that is running on this host, from any of its processes."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ddprepro.check.record.tcp_connections import read_connections
from ddprepro.errors import UsageError

# Each launcher's variables for the rank and the world size: torchrun's, Open MPI's, MPICH's and Slurm's.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_NAMING_A_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
_BACKEND_THREAD = re.compile(r"gloo|nccl", re.IGNORECASE)
_PYTHON = re.compile(r"/(lib)?python[\d.]*\w?(\.so[\d.]*)?( \(deleted\))?$", re.MULTILINE)
_CHORES = ("resource_tracker", "compile_worker")


@dataclass(frozen=True)
class Ranks:
    processes: dict[int, psutil.Process]
    world_size: int
    are_numbered: bool  # or else their numbers are only the order in which they started


def is_python(process: psutil.Process) -> bool:
    """Raises PermissionError for another user's process."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return bool(_PYTHON.search(Path(f"/proc/{process.pid}/maps").read_text(errors="replace")))
    return False


def backend_threads(pid: int) -> list[Path]:
    threads = []
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            threads += [name.parent] * bool(_BACKEND_THREAD.search(name.read_text(errors="replace")))
    return threads


def _numbers(process: psutil.Process) -> tuple[int, int] | None:
    """Its rank and the world size, as it was started: what it has set since then cannot be seen."""
    variables = process.environ()
    for rank, world_size in _VARIABLES:
        if variables.get(rank, "").isdecimal() and variables.get(world_size, "").isdecimal():
            return int(variables[rank]), int(variables[world_size])
    return None


def _job_of(process: psutil.Process) -> tuple[object, ...]:
    variables = process.environ()
    numbers, network = _numbers(process), os.readlink(f"/proc/{process.pid}/ns/net")
    return numbers and numbers[1], network, *map(variables.get, _NAMING_A_JOB)


def _pythons(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Oldest first."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, PermissionError):
            if process.pid != os.getpid() and is_python(process):
                is_a_chore = any(chore in word for word in process.cmdline() for chore in _CHORES)
                found += [] if is_a_chore else [(process.create_time(), process.pid, process)]
    return [process for *_, process in sorted(found)]


def _by_number(processes: list[psutil.Process]) -> dict[int, psutil.Process]:
    """A rank's workers, and its wrappers, have its variables too."""
    ranks: dict[int, psutil.Process] = {}
    for process in sorted(processes, key=lambda process: not backend_threads(process.pid)):
        with contextlib.suppress(psutil.Error):
            if numbers := _numbers(process):
                ranks.setdefault(numbers[0], process)
    return ranks


def launched_ranks(launcher: psutil.Process) -> dict[int, psutil.Process]:
    return _by_number(_pythons(launcher.children(recursive=True)))


def _was_made_by_its_parent(process: psutil.Process, parent: psutil.Process) -> bool:
    """By multiprocessing, or by Lightning, whose first rank starts the others."""
    words = process.cmdline()
    is_lightnings = "LOCAL_RANK" in process.environ() and "LOCAL_RANK" not in parent.environ() and not _numbers(process)
    is_ours = words == parent.cmdline() or any("from multiprocessing." in word for word in words)
    return bool(_pythons([parent])) and (is_ours or is_lightnings)


def _root(process: psutil.Process) -> psutil.Process:
    with contextlib.suppress(psutil.AccessDenied):
        while (parent := process.parent()) and _was_made_by_its_parent(process, parent):
            process = parent
    return process


def _of_the_same_job(rank: psutil.Process) -> list[psutil.Process]:
    job, peers = _job_of(rank), []
    is_named = any(job[2:])
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _job_of(process) == job and (is_named or process.ppid() == rank.ppid()):
                peers.append(process)
    return _pythons(peers)


def _with_its_peers(rank: psutil.Process) -> list[psutil.Process]:
    """Ranks that were started by hand have nothing in common but their connections."""
    candidates = _pythons(process for process in psutil.process_iter() if backend_threads(process.pid))
    ends: dict[int, set[tuple[str, str]]] = {}
    for process in candidates:
        with contextlib.suppress(OSError, psutil.Error):
            ends[process.pid] = {(one.here, one.there) for one in read_connections({0: process.pid})}
    far_ends = {(there, here) for here, there in ends.get(rank.pid, ())}
    return [process for process in candidates if process == rank or far_ends & ends.get(process.pid, set())]


def find_ranks(given: psutil.Process) -> Ranks:
    root = _root(given)
    family = _pythons([root, *root.children(recursive=True)])
    joined = [process for process in family if backend_threads(process.pid)]
    numbered = _by_number(family)
    # Slurm numbers each node's launcher, and a launcher's children inherit that.
    launched = [process for process in family if "RANK" in process.environ()]
    if len({_job_of(process) for process in launched}) > 1 and root not in launched:
        raise UsageError(f"process {given.pid} has started several jobs; give the id of one of them")
    numbered = _by_number(launched) or numbered
    if numbered and len(joined) <= len(numbered):
        first = numbered[min(numbered)]
        return Ranks(_by_number(_of_the_same_job(first)) or numbered, (_numbers(first) or (0, 0))[1], True)
    if not family:
        raise UsageError(f"process {given.pid} ({given.name()}) is not Python, and has started no Python process")
    spawned = [
        process for process in family if process.ppid() == root.pid and "spawn_main" in " ".join(process.cmdline())
    ]
    ranks = sorted({*joined, *([] if root in joined else spawned)}, key=family.index)
    ranks = ranks or [process for process in family if process.ppid() == root.pid] or family[:1]
    if len(joined) == 1 and ranks == joined:
        ranks = _with_its_peers(joined[0])
    return Ranks(dict(enumerate(ranks)), len(ranks), are_numbered=len(ranks) == 1 and not joined)
