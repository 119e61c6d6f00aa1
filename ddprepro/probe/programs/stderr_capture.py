"""Keeping both ends of a command's standard error, since some failures are only printed."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import sys
import threading

from .pseudo_terminal import Terminal

_KEPT_BYTES = 2**19
_MAX_READS_OF_A_BACKLOG = 64
_MILLISECONDS_BETWEEN_LOOKS = 100  # at a terminal's modes, whose changes wake nobody


class Tap:
    """For a standard error that is closed."""

    def __init__(self, with_stdout: bool) -> None:
        self.with_stdout = with_stdout

    def connect(self) -> None:
        """In the command's process, before it starts."""
        if self.with_stdout:
            os.dup2(2 if sys.stderr else os.open(os.devnull, os.O_WRONLY), 1)

    def start(self) -> None:
        pass

    def resize(self) -> bool:
        return False

    def text(self) -> str:
        return ""

    def wait_for_last_writer(self) -> None:
        pass


class _File(Tap):
    """The command writes to the file itself, and it is read afterwards."""

    def __init__(self, with_stdout: bool) -> None:
        super().__init__(with_stdout)
        self._start = os.fstat(2).st_size

    def text(self) -> str:
        with contextlib.suppress(OSError), open("/proc/self/fd/2", "rb") as file:
            file.seek(self._start)
            head = file.read(_KEPT_BYTES)
            file.seek(max(file.tell(), os.fstat(2).st_size - _KEPT_BYTES))
            return (head + file.read(_KEPT_BYTES)).decode(errors="replace")
        return ""


class _Relay(Tap):
    """The command writes to a pipe, or to a terminal if ours is one, for as long as any of its processes lives."""

    def __init__(self, with_stdout: bool) -> None:
        # Two streams that share a destination must share the way there, or their lines would change places.
        super().__init__(with_stdout or bool(sys.stdout and os.path.sameopenfile(1, 2)))
        self._terminal = Terminal() if os.isatty(2) else None
        self._reader, self._writer = (self._terminal.ours, self._terminal.theirs) if self._terminal else os.pipe()
        self._is_open = True
        self._head, self._tail = bytearray(), bytearray()
        self._turn = threading.Lock()
        self._thread = threading.Thread(target=self._relay)
        os.set_blocking(self._reader, False)

    def connect(self) -> None:
        os.dup2(self._writer, 2)
        super().connect()

    def start(self) -> None:
        os.close(self._writer)
        self._thread.start()

    def resize(self) -> bool:
        return bool(self._terminal and self._is_open and self._terminal.copy_size())

    def _pass_on(self) -> bool:
        """False if there was nothing to read. Raises OSError when either side has gone."""
        try:
            data = os.read(self._reader, 2**16)
        except BlockingIOError:
            return False
        if not data:
            raise BrokenPipeError
        (self._head if len(self._head) < _KEPT_BYTES else self._tail).extend(data)
        del self._tail[:-_KEPT_BYTES]
        while data:
            select.select([], [2], [])  # whoever shares it may have made it non-blocking
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(2, data) :]
        return True

    def _wait_for_output(self) -> None:
        """Raises OSError when the reader of standard error has gone."""
        terminal, ends = self._terminal, select.poll()
        ends.register(self._reader, select.POLLIN)
        ends.register(2, select.POLLIN if terminal and terminal.wants_keys else 0)
        news = dict(ends.poll(_MILLISECONDS_BETWEEN_LOOKS if terminal else None)).get(2, 0)
        if news & ~select.POLLIN:
            raise BrokenPipeError
        if terminal:
            terminal.copy_modes()
            if news and terminal.wants_keys:
                terminal.copy_keys()

    def _relay(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._wait_for_output()
                with self._turn:
                    self._pass_on()
        with self._turn:
            self._is_open = False
            os.close(self._reader)  # so that a write fails, as it would have without us

    def text(self) -> str:
        with self._turn, contextlib.suppress(OSError):
            for _ in range(_MAX_READS_OF_A_BACKLOG):
                if not (self._is_open and self._pass_on()):
                    break
        return (self._head + self._tail).decode(errors="replace")

    def wait_for_last_writer(self) -> None:
        self._thread.join()


def open_tap(stdout_to_stderr: bool) -> Tap:
    if not sys.stderr:
        return Tap(stdout_to_stderr)
    return (_File if stat.S_ISREG(os.fstat(2).st_mode) else _Relay)(stdout_to_stderr)
