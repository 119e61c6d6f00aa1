"""What this machine can bear."""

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
_BYTES_PER_PROCESS = 400 * 2**20  # what a process holds privately once it has imported torch
_MAX_JOBS = 16


def _cgroup_limit(name: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # no cgroup v2, or no limit ("max")
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    return []


def cores() -> int:
    quota = _cgroup_limit("cpu.max")
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, math.ceil(quota[0] / quota[1])) if quota else allowed


def _memory() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])


def check_ranks(ranks: int) -> None:
    limit = max(2, min(_MAX_RANKS, _memory() // _BYTES_PER_PROCESS))
    if not 1 <= ranks <= limit:
        why = "" if limit == _MAX_RANKS else " (what this machine's memory holds)"
        raise UsageError(f"--gpus must be from 1 to {limit}{why}, not {ranks}")


def default_jobs(ranks: int) -> int:
    # A script's ranks spend about half of their time waiting for their launcher or for each other.
    by_cores = 2 * cores() // max(ranks, 2)
    by_memory = min(psutil.virtual_memory().available, _memory()) // ((ranks + 2) * _BYTES_PER_PROCESS)
    return max(1, min(by_cores, by_memory, _MAX_JOBS))


def hardware() -> str:
    return f"{platform.system()} {platform.machine()}, {counted(cores(), 'core')}, {_memory() / 2**30:.0f} GiB"


def private_shm_prefix(size: str) -> list[str]:
    """The start of a command line that runs the rest with a /dev/shm of its own."""
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "sh"]


@functools.cache
def can_mount_private_shm() -> bool:
    try:
        return subprocess.run([*private_shm_prefix("1m"), "true"], capture_output=True).returncode == 0
    except OSError:
        return False
