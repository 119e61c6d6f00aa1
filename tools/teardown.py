"""Runs torchrun scripts many times under stress, and counts those that hang or abort instead of exiting.

`python -m tools.teardown [--runs N] [--ranks N] [--starve] SCRIPT...`, on the interpreter to be measured. The ranks are
forked from a process that has imported torch, to save that time, but unlike a warm start they leave through Python's
real shutdown. A job's ranks share one core, which is when the fault shows.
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

SECONDS_TO_HANG = 30


@dataclass
class Run:
    script: str
    running: set[int]
    deadline: float
    returncodes: list[int] = field(default_factory=list)

    def outcome(self) -> str | None:
        """None while it is still going."""
        overdue = time.monotonic() > self.deadline
        for pid in list(self.running):
            if overdue:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if overdue else os.WNOHANG)
            if ended:
                self.running.remove(pid)
                self.returncodes.append(os.waitstatus_to_exitcode(status))
        if self.running:
            return None
        if overdue:
            return "hung"
        return "aborted" if min(self.returncodes) < 0 else "raised" if any(self.returncodes) else "clean"


def preload(starve: bool) -> None:
    dist: Any = importlib.import_module("torch.distributed")
    has_dynamo = False
    with contextlib.suppress(ImportError):
        has_dynamo = bool(importlib.import_module("torch._dynamo"))
    join = dist.init_process_group

    def join_as_a_fresh_rank_would(*arguments: Any, **keywords: Any) -> None:
        join(*arguments, **keywords)
        if has_dynamo:  # imported after the join, as it normally is, it keeps the group in a default argument
            dist.kept_to_the_end = dist.group.WORLD
        for thread in map(int, os.listdir("/proc/self/task")) if starve else ():
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))

    dist.init_process_group = join_as_a_fresh_rank_would
    gc.freeze()


def start_rank(script: str, rank: int, ranks: int, port: int, core: int) -> int:
    if pid := os.fork():
        return pid
    os.sched_setaffinity(0, [core])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_PORT=str(port))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    runpy.run_path(script, run_name="__main__")
    sys.exit()


def measure(scripts: list[str], runs: int, ranks: int, cores: list[int]) -> dict[str, collections.Counter[str]]:
    """One job at a time for each entry of `cores`."""
    counts = {script: collections.Counter[str]() for script in scripts}
    waiting, going = list(enumerate(scripts * runs)), dict[int, Run]()
    while waiting or going:
        time.sleep(0.02)
        for slot, core in enumerate(cores):
            if slot in going and (outcome := going[slot].outcome()):
                counts[going.pop(slot).script][outcome] += 1
            if slot not in going and waiting:
                number, script = waiting.pop()
                pids = {start_rank(script, rank, ranks, 10000 + number % 9000, core) for rank in range(ranks)}
                going[slot] = Run(script, pids, time.monotonic() + SECONDS_TO_HANG)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--starve", action="store_true", help="no load, but gloo's threads yield to the rank's own")
    parser.add_argument("scripts", nargs="+")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1")
    preload(arguments.starve)
    cores = sorted(os.sched_getaffinity(0))
    if not arguments.starve:
        spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"  # for as long as this process lives
        subprocess.Popen([sys.executable, "-c", spin])
        cores *= 3
    counts = measure(arguments.scripts, arguments.runs, arguments.ranks, cores)
    for script, outcomes in counts.items():
        print(f"{script}: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}")
    return int(any(set(outcomes) != {"clean"} for outcomes in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
