"""The terminal, where nothing is ever read as markup."""

import contextlib
import io
import os
import sys
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from ddprepro.report.wrapping import Styled, fitted, fitted_command, screen_width
from ddprepro.text import printable


class _LossyFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def open_lossy_stderr() -> Console:
    """Drops what it cannot write, where rich would end the program: the reader may have gone, or the disk be full."""
    if not sys.stderr:
        return Console(quiet=True)
    file = io.BufferedWriter(_LossyFile(sys.stderr.fileno(), "w", closefd=False))
    return open_console(stderr=True, file=io.TextIOWrapper(file, sys.stderr.encoding, errors="replace"))


def open_console(stderr: bool = False, file: TextIO | None = None) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(
        file=file,
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        # rich keeps bold under NO_COLOR; people who set it want no escape codes in their logs.
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        width=screen_width(stream) or 120,
    )


def say(console: Console, *parts: str | Styled) -> None:
    """Prints one line, from plain strings and (text, style) pairs."""
    console.print(Text.assemble(*fitted(parts, width_of(console))), soft_wrap=True)


def say_command(console: Console, line: str) -> None:
    console.print(Text(fitted_command(printable(line), width_of(console)), "dim"), soft_wrap=True)


def width_of(console: Console) -> int | None:
    # While a progress bar is up, sys.stdout is rich's stand-in for it.
    return screen_width(sys.__stderr__ if console.stderr else sys.__stdout__)
