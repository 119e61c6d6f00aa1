"""The harness's end of a keeper: a job whose processes all end when it does."""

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

from ddprepro.process.variables import PROBE_FOLDER

_START_KEEPER = (
    "import sys; sys.path.append(sys.argv[2]); from ddprepro_probe.programs.case_supervisor import main; main()"
)


class Job:
    """A context manager. On leaving it, no process of the job is left."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        cwd: Path,
        stdout: Path | None,
        stderr: Path | None,
        *,
        scratch: Path | None = None,
        warm_keeper: socket.socket | None = None,
        **for_warm_start: Any,
    ) -> None:
        """`scratch` is removed if the harness dies."""
        self.returncode: int | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        self._control = warm_keeper or self._start_keeper()
        order = {
            "command": list(command),
            "env": dict(variables),
            "cwd": cwd,
            "streams": [os.devnull, stdout, stderr],
            "scratch": scratch,
        }
        self._control.sendall(json.dumps(order | for_warm_start, default=str).encode() + b"\n")

    def _start_keeper(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START_KEEPER, str(theirs.fileno()), str(PROBE_FOLDER)],
                pass_fds=[theirs.fileno()],
                stderr=subprocess.DEVNULL,
            )
        return ours

    def has_exited(self, within: float) -> bool:
        if self.returncode is None and select.select([self._control], [], [], within)[0]:
            self.returncode = json.loads(self._control.recv(64) or b"null")
            if self.returncode is None:
                raise OSError("the process that supervises the job was ended from outside")
        return self.returncode is not None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        with self._control, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            while self._control.recv(64):  # the keeper closes its end once the last process is gone
                pass
        if self._keeper:
            self._keeper.wait()
