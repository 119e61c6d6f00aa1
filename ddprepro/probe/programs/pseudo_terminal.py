"""A pseudo-terminal that stands in for the real one on standard error, and keeps the two alike."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import termios

from . import process_tree

_OUTPUT_FLAGS = 1  # in a list of modes


class Terminal:
    def __init__(self) -> None:
        self.ours, self.theirs = os.openpty()
        self.wants_keys = False
        self._name = os.ttyname(self.theirs)
        self._modes = termios.tcgetattr(2)
        self._processing = self._modes[_OUTPUT_FLAGS] & termios.OPOST
        self._modes[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real one will do it
        termios.tcsetattr(self.theirs, termios.TCSANOW, self._modes)
        self._modes = self._first_modes = termios.tcgetattr(self.ours)
        self.copy_size()

    def copy_size(self) -> bool:
        """Whether it had changed."""
        with contextlib.suppress(OSError):
            old, new = (fcntl.ioctl(end, termios.TIOCGWINSZ, bytes(8)) for end in (self.ours, 2))
            fcntl.ioctl(self.ours, termios.TIOCSWINSZ, new)
            return new != old
        return False

    def copy_modes(self) -> None:
        """curses sets them through standard output. less does too, and opens that terminal by name for its keys."""
        with contextlib.suppress(OSError, termios.error):
            modes = termios.tcgetattr(self.ours)
            if os.tcgetpgrp(2) != os.getpgrp():  # in the background, the terminal is another program's
                self.wants_keys = False
            elif modes != self._modes:
                self._modes = list(modes)
                self.wants_keys = modes != self._first_modes and any(map(self._is_read_by, process_tree.everyone()))
                modes[_OUTPUT_FLAGS] |= self._processing
                termios.tcsetattr(2, termios.TCSANOW, modes)

    def _is_read_by(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            for link in list(os.scandir(f"/proc/{pid}/fd")):
                if os.readlink(link) == self._name and not os.lstat(link).st_mode & stat.S_IWUSR:
                    return True
        return False

    def copy_keys(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self.ours, os.read(2, 1024))
