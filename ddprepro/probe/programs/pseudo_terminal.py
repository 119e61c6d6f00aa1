"""A pseudo-terminal for the command's standard error, so that the command still sees a terminal under `check`."""

import contextlib
import fcntl
import os
import stat
import termios

from . import process_tree

_OFLAG = 1  # the index of the output flags in the result of termios.tcgetattr


class PseudoTerminal:
    """A pseudo-terminal whose size and modes are kept in sync with the real terminal on file descriptor 2."""

    def __init__(self) -> None:
        self.master, self.slave = os.openpty()
        self.wants_keys = False  # True while a process of the job reads key presses from the pseudo-terminal
        self._path = os.ttyname(self.slave)
        modes = termios.tcgetattr(2)
        self._opost_flag = modes[_OFLAG] & termios.OPOST
        modes[_OFLAG] &= ~termios.OPOST  # The real terminal will post-process the output.
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self._modes = self._initial_modes = termios.tcgetattr(self.master)
        self.copy_size()

    def copy_size(self) -> bool:
        """Copy the window size from the real terminal, and return True if it changed."""
        with contextlib.suppress(OSError):
            old_size, new_size = (fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)) for fd in (self.master, 2))
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, new_size)
            return new_size != old_size
        return False

    def copy_modes(self) -> None:
        """Copy to the real terminal any modes that the job has set on the pseudo-terminal.

        curses sets modes through standard output. `less` does too, and opens that terminal by name to read keys.
        """
        with contextlib.suppress(OSError, termios.error):
            modes = termios.tcgetattr(self.master)
            if os.tcgetpgrp(2) != os.getpgrp():  # The job is in the background, so another program owns the terminal.
                self.wants_keys = False
            elif modes != self._modes:
                self._modes = list(modes)
                self.wants_keys = modes != self._initial_modes and any(map(self._is_reader, process_tree.descendants()))
                modes[_OFLAG] |= self._opost_flag
                termios.tcsetattr(2, termios.TCSANOW, modes)

    def _is_reader(self, pid: int) -> bool:
        """Return True if a process has the pseudo-terminal open for reading only."""
        with contextlib.suppress(OSError):
            links = list(os.scandir(f"/proc/{pid}/fd"))
            return any(os.readlink(link) == self._path and not os.lstat(link).st_mode & stat.S_IWUSR for link in links)
        return False

    def copy_keys(self) -> None:
        """Copy key presses from the real terminal to the pseudo-terminal."""
        with contextlib.suppress(OSError):
            os.write(self.master, os.read(2, 1024))
