"""This machine's CPU cores and memory, the number of ranks and jobs that they allow, and a private /dev/shm."""

import contextlib
import functools
import math
import os
import platform
import subprocess
from pathlib import Path

import psutil

from ddprepro.errors import UsageError
from ddprepro.text import counted

_MAX_RANKS = 64
_BYTES_PER_PROCESS = 400 * 2**20  # the private memory of a process that has imported torch
_MAX_JOBS = 16


def _cgroup_limit(name: str) -> list[int]:
    """Return the numbers in a cgroup v2 file, or an empty list if the file is missing or says "max" (no limit)."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    return []


def _usable_cores() -> int:
    quota = _cgroup_limit("cpu.max")
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, math.ceil(quota[0] / quota[1])) if quota else allowed


def _memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])


def require_supported_world_size(ranks: int) -> None:
    """Raise UsageError if this machine cannot run a job with this many ranks."""
    limit = max(2, min(_MAX_RANKS, _memory_bytes() // _BYTES_PER_PROCESS))
    if not 1 <= ranks <= limit:
        reason = "" if limit == _MAX_RANKS else " (the most ranks that fit in this machine's memory)"
        raise UsageError(f"--gpus must be from 1 to {limit}{reason}, not {ranks}")


def default_parallel_jobs(ranks: int) -> int:
    """Return how many jobs with this many ranks to run at the same time.

    A core is counted twice, because ranks spend about half of their time waiting for their launcher or for each other.
    """
    by_cores = 2 * _usable_cores() // max(ranks, 2)
    by_memory = min(psutil.virtual_memory().available, _memory_bytes()) // ((ranks + 2) * _BYTES_PER_PROCESS)
    return max(1, min(by_cores, by_memory, _MAX_JOBS))


def describe_hardware() -> str:
    """Describe this machine in one line, such as "Linux x86_64, 2 cores, 8 GiB"."""
    cores = counted(_usable_cores(), "core")
    return f"{platform.system()} {platform.machine()}, {cores}, {_memory_bytes() / 2**30:.0f} GiB"


def private_shm_prefix(size: str) -> list[str]:
    """Return the words to put before a command so that it runs with a private /dev/shm of the given size."""
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "sh"]


@functools.cache
def can_mount_private_shm() -> bool:
    try:
        return subprocess.run([*private_shm_prefix("1m"), "true"], capture_output=True).returncode == 0
    except OSError:
        return False
