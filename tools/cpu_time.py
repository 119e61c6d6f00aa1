"""Compares the CPU time of commands on a machine whose speed changes over time.

The commands take turns: while one runs, the others are suspended. A change in the machine's speed then affects all of
them equally, and they do not compete for cores or CPU caches.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass

import psutil

# `check` does some work once per second of wall-clock time. Shorter turns would exaggerate the cost of that work.
_TURN_SECONDS = 1.0


@dataclass(frozen=True)
class CommandResult:
    """The CPU time and the output of a command that has exited."""

    cpu_seconds: float  # This is the total over all processes of the command.
    output: str


class _Job:
    """A command that runs in turns. `result` is set when it exits."""

    def __init__(self, command: list[str]) -> None:
        self.result: CommandResult | None = None
        self._command = command
        self._process: psutil.Popen | None = None
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115

    def signal_all(self, signal_number: int) -> None:
        """Signal each process separately, because torchrun starts every rank in its own session."""
        if self._process and not self.result:
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)

    def run_one_turn(self) -> None:
        self.signal_all(signal.SIGCONT)
        if not self._process:
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            with open(self._output.name, "w") as output:
                self._process = psutil.Popen(self._command, env=variables, stdout=output, stderr=subprocess.STDOUT)
        time.sleep(_TURN_SECONDS)
        exited_pid, _, usage = os.wait4(self._process.pid, os.WNOHANG)
        if exited_pid:
            with self._output:
                self.result = CommandResult(usage.ru_utime + usage.ru_stime, self._output.read())
        self.signal_all(signal.SIGSTOP)


def run_in_turns(commands: list[list[str]]) -> list[CommandResult]:
    """Run the commands in turns until all have exited, and return their results in the same order."""
    jobs = [_Job(command) for command in commands]
    try:
        while unfinished := [job for job in jobs if not job.result]:
            for job in unfinished:
                job.run_one_turn()
    finally:
        for job in jobs:
            job.signal_all(signal.SIGKILL)
    return [job.result for job in jobs if job.result]
