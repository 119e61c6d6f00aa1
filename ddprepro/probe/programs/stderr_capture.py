"""Capturing the start and the end of a command's standard error, because some failures are only printed there."""

import contextlib
import os
import select
import stat
import sys
import threading

from .pseudo_terminal import PseudoTerminal

_MAX_BYTES_AT_EACH_END = 2**19
_MAX_BACKLOG_READS = 64
_TERMINAL_POLL_MILLISECONDS = 100  # A change of a terminal's modes raises no event, so they are polled.


class StderrCapture:
    """The base class, which captures nothing. It is used directly when standard error is closed."""

    def redirect_streams(self) -> None:
        """Set up the standard streams. This is called in the command's process, before the command starts."""

    def start(self) -> None:
        """Start to capture. This is called in the supervisor, after it has forked the command's process."""

    def resize_terminal(self) -> bool:
        """Give the pseudo-terminal, if there is one, the size of the real terminal. Return True if it changed."""
        return False

    def text(self) -> str:
        """Return the start and the end of what the command has written so far."""
        return ""

    def wait_for_last_writer(self) -> None:
        """Wait until no process of the job needs the supervisor to copy its standard error."""


class _FileCapture(StderrCapture):
    """The capture for a regular file. The command writes to the file directly, and the file is read afterwards."""

    def __init__(self) -> None:
        self._start_offset = os.fstat(2).st_size

    def text(self) -> str:
        with contextlib.suppress(OSError), open("/proc/self/fd/2", "rb") as file:
            file.seek(self._start_offset)
            head = file.read(_MAX_BYTES_AT_EACH_END)
            file.seek(max(file.tell(), os.fstat(2).st_size - _MAX_BYTES_AT_EACH_END))
            return (head + file.read(_MAX_BYTES_AT_EACH_END)).decode(errors="replace")
        return ""


class _RelayCapture(StderrCapture):
    """The capture for any other destination. A thread copies the output there while any process of the job is alive.

    The command writes to a pipe, or to a pseudo-terminal if standard error is a terminal. If standard output has the
    same destination, it goes through the relay too. Otherwise, the lines of the two streams would be reordered.
    """

    def __init__(self) -> None:
        self._descriptors = (1, 2) if sys.stdout and os.path.sameopenfile(1, 2) else (2,)
        self._terminal = PseudoTerminal() if os.isatty(2) else None
        self._reader, self._writer = (self._terminal.master, self._terminal.slave) if self._terminal else os.pipe()
        self._is_open = True
        self._head, self._tail = bytearray(), bytearray()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._relay)
        os.set_blocking(self._reader, False)

    def redirect_streams(self) -> None:
        for descriptor in self._descriptors:
            os.dup2(self._writer, descriptor)

    def start(self) -> None:
        os.close(self._writer)
        self._thread.start()

    def resize_terminal(self) -> bool:
        return bool(self._terminal and self._is_open and self._terminal.copy_size())

    def _copy_chunk(self) -> bool:
        """Copy some output to standard error. Return False if there was none. Raise OSError if either end is closed."""
        try:
            data = os.read(self._reader, 2**16)
        except BlockingIOError:
            return False
        if not data:
            raise BrokenPipeError
        (self._head if len(self._head) < _MAX_BYTES_AT_EACH_END else self._tail).extend(data)
        del self._tail[:-_MAX_BYTES_AT_EACH_END]
        while data:
            select.select([], [2], [])  # Another process that shares standard error may have made it non-blocking.
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(2, data) :]
        return True

    def _wait_for_output(self) -> None:
        """Wait for output, and keep the two terminals in sync. Raise OSError if standard error has no reader."""
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        poller.register(2, select.POLLIN if self._terminal and self._terminal.wants_keys else 0)
        stderr_events = dict(poller.poll(_TERMINAL_POLL_MILLISECONDS if self._terminal else None)).get(2, 0)
        if stderr_events & ~select.POLLIN:
            raise BrokenPipeError
        if self._terminal:
            self._terminal.copy_modes()
            if stderr_events and self._terminal.wants_keys:
                self._terminal.copy_keys()

    def _relay(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._wait_for_output()
                with self._lock:
                    self._copy_chunk()
        with self._lock:
            self._is_open = False
            os.close(self._reader)  # The command's next write now fails, as it would without ddprepro.

    def text(self) -> str:
        with self._lock, contextlib.suppress(OSError):
            for _ in range(_MAX_BACKLOG_READS):
                if not (self._is_open and self._copy_chunk()):
                    break
        return (self._head + self._tail).decode(errors="replace")

    def wait_for_last_writer(self) -> None:
        self._thread.join()


def open_capture() -> StderrCapture:
    """Return the capture that suits the standard error of this process."""
    if not sys.stderr:
        return StderrCapture()
    return _FileCapture() if stat.S_ISREG(os.fstat(2).st_mode) else _RelayCapture()
