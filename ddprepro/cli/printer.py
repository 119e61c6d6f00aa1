"""Prints ddprepro's messages, with wrapping and colour on a terminal. Text in a line is never interpreted as markup.

Plain lines do not use rich, because importing it would take a tenth of the time that list and diagnose are allowed.
"""

import contextlib
import io
import os
import sys
from typing import TYPE_CHECKING, Any, TextIO

import typer

from ddprepro.cli.line_wrapping import Styled, screen_width, wrap_command, wrap_styled
from ddprepro.errors import UsageError
from ddprepro.text import printable

if TYPE_CHECKING:
    from rich.console import Console


class _LossyFile(io.FileIO):
    """A file that ignores write errors."""

    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def _apply_style(text: str, style: str) -> str:
    words = set(style.split())
    colour = next(iter(words - {"bold", "dim"}), None)
    return typer.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None) if words else text


class Printer:
    """Prints lines to one stream. The stream is None if it was closed, and then nothing is printed."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    @classmethod
    def lossy_stderr(cls) -> "Printer":
        """Return a printer for standard error that ignores write errors, such as a closed pipe or a full disk."""
        if not sys.stderr:
            return cls(None)
        file = io.BufferedWriter(_LossyFile(sys.stderr.fileno(), "w", closefd=False))
        return cls(io.TextIOWrapper(file, sys.stderr.encoding, errors="replace"))

    @property
    def width(self) -> int | None:
        """Return the width of the terminal, or None if the stream is not a terminal."""
        return screen_width(self._stream)

    @property
    def _has_colour(self) -> bool:
        on_a_terminal = bool(self.width) and os.environ.get("TERM") != "dumb"
        return not os.environ.get("NO_COLOR") and (on_a_terminal or bool(os.environ.get("FORCE_COLOR")))

    def _write(self, parts: list[Styled]) -> None:
        if self._stream:
            line = "".join(_apply_style(text, style) for text, style in parts)
            try:
                typer.echo(line, self._stream, color=self._has_colour)
            except BrokenPipeError:  # typer then exits without a message, as `| head` expects
                raise
            except OSError as error:
                raise UsageError(f"cannot write the output: {error.strerror}") from None

    def print(self, *parts: str | Styled) -> None:
        """Print one line, made of plain strings and (text, style) pairs. A style has words such as "bold red"."""
        self._write(wrap_styled(parts, self.width))

    def print_command(self, indent: str, command: str) -> None:
        """Print a shell command so that it can be pasted, even if it has to be wrapped."""
        self._write([(wrap_command(indent, printable(command), self.width), "dim")])

    def print_markdown(self, text: str) -> None:
        from rich.markdown import Markdown

        self.rich_console().print(Markdown(printable(text), hyperlinks=False))

    def rich_console(self) -> "Console":
        from rich.console import Console

        # rich still uses bold under NO_COLOR, but users who set it want no escape codes in their logs.
        return Console(file=self._stream, color_system="auto" if self._has_colour else None, width=self.width or 120)
