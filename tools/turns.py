"""Comparing the CPU time of commands on a machine whose speed drifts.

The commands take turns, and the others are suspended meanwhile. So a drift falls on all alike, and none crowds another
out of a core or its caches.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass

import psutil

# Under `check`, periodic work falls due once a second. Shorter turns would give it more than its share.
_SECONDS_IN_A_TURN = 1.0


@dataclass(frozen=True)
class Run:
    cpu_seconds: float  # of every process of the command
    output: str


class _Job:
    def __init__(self, command: list[str]) -> None:
        self.run: Run | None = None
        self._command = command
        self._process: psutil.Popen | None = None
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115

    def send(self, number: int) -> None:
        """To each process, since torchrun gives every rank a session of its own."""
        if self._process and not self.run:
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def take_a_turn(self) -> None:
        self.send(signal.SIGCONT)
        if not self._process:
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            with open(self._output.name, "w") as output:
                self._process = psutil.Popen(self._command, env=variables, stdout=output, stderr=subprocess.STDOUT)
        time.sleep(_SECONDS_IN_A_TURN)
        ended, _, usage = os.wait4(self._process.pid, os.WNOHANG)
        if ended:
            with self._output:
                self.run = Run(usage.ru_utime + usage.ru_stime, self._output.read())
        self.send(signal.SIGSTOP)


def take_turns(commands: list[list[str]]) -> list[Run]:
    jobs = [_Job(command) for command in commands]
    try:
        while unfinished := [job for job in jobs if not job.run]:
            for job in unfinished:
                job.take_a_turn()
    finally:
        for job in jobs:
            job.send(signal.SIGKILL)
    return [job.run for job in jobs if job.run]
