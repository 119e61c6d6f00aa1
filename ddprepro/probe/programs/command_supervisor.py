"""The parent of a command under `check`. It passes signals on, and ends nothing unless it is told to.

It starts with every signal blocked, in the process group of ddprepro and the command. So a signal that is pending here
was sent to the whole group, or to every process of a scheduler's job, and the command has had it already.

Each byte on its socket is a signal that ddprepro received, or END_THE_JOB. It answers once, when the command is over.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
from typing import NoReturn

from ..protocol import ENDING_FILE
from . import process_tree
from .stderr_capture import Tap, open_tap

END_THE_JOB = 0
_SECONDS_BETWEEN_RECIPIENTS = 0.1  # a scheduler signals a job's processes one after another
_SECONDS_TO_LEAVE = 1.0  # for helpers that exit when their parent does, such as multiprocessing's resource tracker
_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def _starting_environment() -> dict[bytes, bytes]:
    """os.environ will not do: in the C locale, Python adds LC_CTYPE to it."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0") if entry]
    return {name: value for name, _, value in entries if name != b"ESCORT_START"}


def _become(command: list[str], ignored: list[int], blocked: list[int]) -> NoReturn:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    path, variables = shutil.which(command[0]) or command[0], _starting_environment()
    try:
        os.execve(path, command, variables)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which execvp(3) gives to the shell
            os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], variables)
        print(f"ddprepro: cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if error.errno == errno.ENOENT else 126)


def _discard(signals: set[int]) -> None:
    while signals and signal.sigtimedwait(signals, 0):
        pass


class _Escort:
    def __init__(self, control: socket.socket, command: int, tap: Tap, follow_stops: bool, scratch: str) -> None:
        self.control, self.command, self.tap, self.scratch = control, command, tap, scratch
        self.returncode: int | None = None
        self.harness, self.follow_stops = os.getppid(), follow_stops
        self.harness_is_stopped = self.told_to_end = False
        self.unclaimed: set[int] = set()
        self.woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def reap(self) -> bool:
        """False once no child is left."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                if not pid:
                    return True
                if pid == self.command:
                    self._follow(status)
        except ChildProcessError:
            return False

    def _follow(self, status: int) -> None:
        # A shell learns that Ctrl-Z has stopped a job from its own child, which is ddprepro.
        is_stopped_by_harness = os.WIFSTOPPED(status) and os.path.exists(os.path.join(self.scratch, ENDING_FILE))
        if self.follow_stops and not is_stopped_by_harness and os.WIFSTOPPED(status) != self.harness_is_stopped:
            self.harness_is_stopped = os.WIFSTOPPED(status)
            process_tree.send(self.harness, signal.SIGSTOP if self.harness_is_stopped else signal.SIGCONT)
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self.returncode = process_tree.returncode_of(status)

    def _pass_on(self, number: int) -> None:
        resized = number == signal.SIGWINCH and self.tap.resize()  # after the command was told, so it is told again
        sent_to_all = signal.sigtimedwait([number], _SECONDS_BETWEEN_RECIPIENTS)
        self.unclaimed.discard(number)
        overtaken = number in _STOPS and signal.SIGCONT in signal.sigpending()
        if self.returncode is not None or overtaken:
            return
        if resized or not sent_to_all or os.getpgid(self.command) != os.getpgrp():
            process_tree.send(self.command, number)

    def obey(self, seconds: float) -> None:
        """Waits for one order, or for news of a child. Raises EOFError if ddprepro has been killed."""
        ready = select.select([self.control.fileno(), self.woken], [], [], seconds)[0]
        if self.woken in ready:
            os.read(self.woken, 256)
        if self.control.fileno() in ready:
            order = self.control.recv(1)
            if not order:
                raise EOFError
            if order[0] == END_THE_JOB:
                self.told_to_end = True
            else:
                self._pass_on(order[0])
        elif not ready:  # a signal that ddprepro did not get must not be mistaken for a later one that it does
            _discard(self.unclaimed)
            self.unclaimed = set(signal.sigpending())

    def _wind_up(self, seconds: float) -> None:
        """A process gets SIGTERM only once its parent has gone, for the parent may need it to save a checkpoint."""
        asked: set[int] = set()
        deadline = time.monotonic() + seconds
        while self.reap() and time.monotonic() < deadline:
            for pid in set(process_tree.children()) - asked:
                process_tree.send(pid, signal.SIGTERM)
                asked.add(pid)
            self.obey(0.2)
        process_tree.kill_all()

    def see_out(self, seconds_to_wind_up: float) -> dict[str, object]:
        while self.reap() and self.returncode is None and not self.told_to_end:
            self.obey(1.0)
        if self.told_to_end:
            self._wind_up(seconds_to_wind_up)
        return {
            "returncode": -signal.SIGKILL if self.returncode is None else self.returncode,
            "left_running": [] if process_tree.gone_within(_SECONDS_TO_LEAVE) else process_tree.children(),
            "stderr": self.tap.text(),
        }


def main(
    descriptor: int,
    inherited: list[int],
    ignored: list[int],
    blocked: list[int],
    stdout_to_stderr: bool,
    follow_stops: bool,
    scratch: str,
    wind_up: float,
) -> None:
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    tap = open_tap(stdout_to_stderr)
    process_tree.adopt_orphans()
    _discard(set(signal.sigpending()))  # the command was not there to get these
    command = os.fork()
    if not command:
        try:
            tap.connect()
            _become(sys.argv[1:], ignored, blocked)
        finally:
            os._exit(126)
    # Holding a pipe, or a folder, would keep others waiting after the command has let go of it.
    os.chdir("/")
    for number in set(inherited) - {2}:
        os.close(number)
    escort = _Escort(control, command, tap, follow_stops, scratch)
    tap.start()
    try:
        answer = escort.see_out(wind_up)
    except EOFError:
        process_tree.kill_all()
        shutil.rmtree(scratch, ignore_errors=True)
    else:
        with control, contextlib.suppress(OSError):
            control.sendall(json.dumps(answer).encode() + b"\n")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    tap.wait_for_last_writer()
    os._exit(0)
