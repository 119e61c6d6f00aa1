"""Runs torchrun scripts many times under stress, and counts those that hang or abort instead of exiting.

Usage: `python -m tools.teardown [--runs N] [--ranks N] [--starve] SCRIPT...`, with the interpreter to be measured.
To save time, the ranks are forked from a process that has imported torch. Unlike in a warm start, they exit through
Python's real shutdown. All ranks of a job share one core, because that is when these failures appear.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import Any

HANG_TIMEOUT_SECONDS = 30


@dataclass
class Job:
    """One run of a script, with the pids of the ranks that have not exited yet."""

    script: str
    running: set[int]
    deadline: float
    returncodes: list[int] = field(default_factory=list)

    def outcome(self) -> str | None:
        """Reap the ranks that have exited, and return how the job ended, or None if it is still running."""
        overdue = time.monotonic() > self.deadline
        for pid in list(self.running):
            if overdue:
                os.kill(pid, signal.SIGKILL)
            exited_pid, status = os.waitpid(pid, 0 if overdue else os.WNOHANG)
            if exited_pid:
                self.running.remove(pid)
                self.returncodes.append(os.waitstatus_to_exitcode(status))
        if self.running:
            return None
        if overdue:
            return "hung"
        if min(self.returncodes) < 0:
            return "aborted"
        return "raised" if any(self.returncodes) else "clean"


def preload(starve: bool) -> None:
    """Import torch, and patch `init_process_group` so that a forked rank behaves like a newly started one."""
    dist: Any = importlib.import_module("torch.distributed")
    has_dynamo = False
    with contextlib.suppress(ImportError):
        has_dynamo = bool(importlib.import_module("torch._dynamo"))
    original_init = dist.init_process_group

    def init_process_group(*arguments: Any, **keywords: Any) -> None:
        original_init(*arguments, **keywords)
        # torch._dynamo is normally imported after this call, and then keeps the process group alive in a default
        # argument. Here it was imported earlier, so keep a reference in its place.
        if has_dynamo:
            dist.process_group_kept_alive = dist.group.WORLD
        if starve:
            for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))

    dist.init_process_group = init_process_group
    gc.freeze()


def start_rank(script: str, rank: int, ranks: int, port: int, core: int) -> int:
    if pid := os.fork():
        return pid
    os.sched_setaffinity(0, [core])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_PORT=str(port))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    runpy.run_path(script, run_name="__main__")
    sys.exit()


def count_outcomes(scripts: list[str], runs: int, ranks: int, cores: list[int]) -> dict[str, collections.Counter[str]]:
    """Count the outcomes of each script. Each item of `cores` runs one job at a time, so a core may be listed twice."""
    counts = {script: collections.Counter[str]() for script in scripts}
    waiting = list(enumerate(scripts * runs))
    jobs_by_slot: dict[int, Job] = {}
    while waiting or jobs_by_slot:
        time.sleep(0.02)
        for slot, core in enumerate(cores):
            if slot in jobs_by_slot and (outcome := jobs_by_slot[slot].outcome()):
                counts[jobs_by_slot.pop(slot).script][outcome] += 1
            if slot not in jobs_by_slot and waiting:
                number, script = waiting.pop()
                pids = {start_rank(script, rank, ranks, 10000 + number % 9000, core) for rank in range(ranks)}
                jobs_by_slot[slot] = Job(script, pids, time.monotonic() + HANG_TIMEOUT_SECONDS)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--starve", action="store_true", help="give gloo's threads idle priority instead of adding CPU load"
    )
    parser.add_argument("scripts", nargs="+")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1")
    preload(arguments.starve)
    cores = sorted(os.sched_getaffinity(0))
    if not arguments.starve:
        busy_loop = f"import os\nwhile os.getppid() == {os.getpid()}: pass"  # It spins until this process exits.
        subprocess.Popen([sys.executable, "-c", busy_loop])
        cores *= 3
    counts = count_outcomes(arguments.scripts, arguments.runs, arguments.ranks, cores)
    for script, outcomes in counts.items():
        print(f"{script}: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}")
    return int(any(set(outcomes) != {"clean"} for outcomes in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
