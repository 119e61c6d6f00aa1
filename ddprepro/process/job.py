"""Running a command under a case supervisor, which makes sure that none of its processes outlives it.

The other end of the socket is in probe/programs/case_supervisor.py.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddprepro.process.environment_variables import PROBE_FOLDER

_START_CODE = (
    "import sys; sys.path.append(sys.argv[2]); from ddprepro_probe.programs.case_supervisor import main; main()"
)


class SupervisedJob(contextlib.AbstractContextManager["SupervisedJob"]):
    """A context manager that runs a command. When the block exits, every process that the command started is gone.

    The supervisor removes `scratch` if the harness dies. For a warm start, `warm_supervisor` is the socket of
    a supervisor that the warm server has forked, and `warm_start_options` are sent to it.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        cwd: Path,
        stdout: Path | None,
        stderr: Path | None,
        *,
        scratch: Path | None = None,
        warm_supervisor: socket.socket | None = None,
        **warm_start_options: Any,
    ) -> None:
        self.returncode: int | None = None
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._control = warm_supervisor or self._start_supervisor()
        streams = [os.devnull, stdout, stderr]
        spec = {"command": list(command), "env": dict(variables), "cwd": cwd, "streams": streams, "scratch": scratch}
        self._control.sendall(json.dumps(spec | warm_start_options, default=str).encode() + b"\n")

    def _start_supervisor(self) -> socket.socket:
        harness_end, supervisor_end = socket.socketpair()
        with supervisor_end:
            command = [sys.executable, "-I", "-S", "-c", _START_CODE, str(supervisor_end.fileno()), str(PROBE_FOLDER)]
            self._supervisor = subprocess.Popen(command, pass_fds=[supervisor_end.fileno()], stderr=subprocess.DEVNULL)
        return harness_end

    def has_exited(self, within: float) -> bool:
        """Wait up to `within` seconds for the command to exit, and return True if it has."""
        if self.returncode is None and select.select([self._control], [], [], within)[0]:
            self.returncode = json.loads(self._control.recv(64) or b"null")
            if self.returncode is None:
                raise OSError("the process that supervises the job was killed from outside ddprepro")
        return self.returncode is not None

    def __exit__(self, *_: object) -> None:
        with self._control, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            while self._control.recv(64):  # The supervisor closes its end when the last process is gone.
                pass
        if self._supervisor:
            self._supervisor.wait()
