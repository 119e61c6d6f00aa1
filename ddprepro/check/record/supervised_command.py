"""The harness's end of an escort: the user's command, which in the foreground gets this process's signals."""

import contextlib
import fcntl
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ddprepro.check.record.options import Request
from ddprepro.errors import UsageError
from ddprepro.process.signals import IGNORED_AT_START
from ddprepro.process.variables import PROBE_FOLDER

SECONDS_TO_WIND_UP = 30.0  # for the handlers of a job that ddprepro ends, which may be saving a checkpoint
_SECONDS_FOR_A_TURN = 10.0
_END_THE_JOB = 0  # as in the escort
_SENT_BY_THE_KERNEL = 0x80  # SI_KERNEL, as a terminal's signals are
_PASSED_ON = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
_LAST_CALL = signal.SIGURG  # from this process to its own thread; any signal would do


@dataclass(frozen=True)
class Outcome:
    returncode: int
    left_running: list[int]
    stderr: str


def _inherited_descriptors() -> list[int]:
    inherited = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if os.get_inheritable(number):
                inherited.append(number)
    return inherited


class Command:
    """A context manager, which ends the job if it is left by an exception.

    In the foreground, it blocks this process's signals for good, so that none can cut the report short either.
    """

    def __init__(self, request: Request, variables: dict[str, str], scratch: Path) -> None:
        self.had_ctrl_c = False
        self._signalled_at: dict[int, float] = {}
        self._listener = threading.Thread(target=self._listen_for_signals, daemon=True)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # the escort must start so
        try:
            self._start(request, variables, scratch, list(map(int, blocked)))
        finally:
            if not request.foreground:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        if request.foreground:
            self._listener.start()

    def _start(self, request: Request, variables: dict[str, str], scratch: Path, blocked: list[int]) -> None:
        inherited = _inherited_descriptors() if request.foreground else []
        output = subprocess.DEVNULL if request.output == "hidden" else None
        self._control, theirs = socket.socketpair()
        with theirs:  # above 2, so as not to be taken for a standard stream that was closed
            descriptor = fcntl.fcntl(theirs, fcntl.F_DUPFD, 3)
        settings = {
            "descriptor": descriptor,
            "inherited": inherited,
            "ignored": IGNORED_AT_START,
            "blocked": blocked,
            "stdout_to_stderr": request.output == "on_stderr",
            "follow_stops": request.foreground,
            "scratch": str(scratch),
            "wind_up": SECONDS_TO_WIND_UP,
        }
        module = "ddprepro_probe.programs.command_supervisor"
        start = f"import sys; sys.path.append({str(PROBE_FOLDER)!a}); from {module} import main"
        # The escort's command line has the command's words and not ddprepro's name. So `pkill -f` signals the escort
        # just when it signals the command, which is how the escort knows whether to pass the signal on.
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c", "import os; exec(os.environ['ESCORT_START'])"]
        self._escort = subprocess.Popen(
            [*python, *request.command],
            env=variables | {"ESCORT_START": f"{start}; main(**{settings!a})"},
            pass_fds=[*inherited, descriptor],
            cwd=request.cwd,
            stdin=None if request.foreground else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        os.close(descriptor)

    @property
    def pid(self) -> int:
        """The escort's, which every process of the job descends from."""
        return self._escort.pid

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._control:  # if this wait is interrupted too, the closing makes the escort kill the job
            if error and self._control.fileno() >= 0:
                self.end()
                self.is_over(within=2 * SECONDS_TO_WIND_UP)

    def _listen_for_signals(self) -> None:
        while True:
            received = signal.sigwaitinfo(_PASSED_ON)
            if (received.si_signo, received.si_pid) == (_LAST_CALL, os.getpid()):
                break
            self._pass_on(received)
        while pending := signal.sigtimedwait(_PASSED_ON, 0):
            self._pass_on(pending)

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        # Not ours to pass on: the SIGPIPE of a write of our own, and the escort's SIGCONT.
        if received.si_pid not in (os.getpid(), self._escort.pid):
            self._signalled_at[received.si_signo] = time.time()
            self.had_ctrl_c |= (received.si_signo, received.si_code) == (signal.SIGINT, _SENT_BY_THE_KERNEL)
            self._order(received.si_signo)

    def _hear_the_last_signals(self) -> None:
        """On a busy machine, the command can die of a signal before the listener has had a turn to note it."""
        if self._listener.ident and self._listener.is_alive():
            signal.pthread_kill(self._listener.ident, _LAST_CALL)
            self._listener.join(_SECONDS_FOR_A_TURN)

    def _order(self, order: int) -> None:
        with contextlib.suppress(OSError):  # the command is over
            self._control.send(bytes([order]))

    def last_signalled(self, *numbers: int) -> float | None:
        return max(filter(None, map(self._signalled_at.get, numbers)), default=None)

    def end(self) -> None:
        self._order(_END_THE_JOB)

    def is_over(self, within: float) -> bool:
        has_answered = bool(select.select([self._control], [], [], within)[0])
        if has_answered:
            self._hear_the_last_signals()
        return has_answered

    @functools.cached_property
    def outcome(self) -> Outcome:
        """Waits for it. The escort lives on while something that was left running may write to standard error."""
        try:
            with self._control, self._control.makefile("rb") as answer:
                outcome = Outcome(**json.loads(answer.readline()))
        except (OSError, ValueError):
            raise UsageError("the command's parent process was killed; the command may still be running") from None
        with contextlib.suppress(subprocess.TimeoutExpired):  # once reaped, the job counts in `time ddprepro check`
            self._escort.wait(0 if outcome.left_running else 1)
        return outcome
