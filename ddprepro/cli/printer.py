"""Everything that ddprepro says goes through here, and nothing is ever read as markup.

It does without rich, whose import is a tenth of the time that list and diagnose may take.
"""

import contextlib
import io
import os
import sys
from typing import TYPE_CHECKING, Any, TextIO

import typer

from ddprepro.cli.wrapping import Styled, fitted, fitted_command, screen_width
from ddprepro.errors import UsageError
from ddprepro.text import printable

if TYPE_CHECKING:
    from rich.console import Console


class _LossyFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def _in_style(text: str, style: str) -> str:
    words = set(style.split())
    colour = next(iter(words - {"bold", "dim"}), None)
    return typer.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None) if words else text


class Printer:
    def __init__(self, stream: TextIO | None) -> None:
        """None is a stream that was closed."""
        self._stream = stream

    @classmethod
    def lossy_stderr(cls) -> "Printer":
        """Drops what it cannot write: the reader may have gone, or the disk be full."""
        if not sys.stderr:
            return cls(None)
        file = io.BufferedWriter(_LossyFile(sys.stderr.fileno(), "w", closefd=False))
        return cls(io.TextIOWrapper(file, sys.stderr.encoding, errors="replace"))

    @property
    def width(self) -> int | None:
        """None off a terminal."""
        return screen_width(self._stream)

    @property
    def _has_colour(self) -> bool:
        on_a_terminal = bool(self.width) and os.environ.get("TERM") != "dumb"
        return not os.environ.get("NO_COLOR") and (on_a_terminal or bool(os.environ.get("FORCE_COLOR")))

    def _write(self, parts: list[Styled]) -> None:
        if self._stream:
            line = "".join(_in_style(text, style) for text, style in parts)
            try:
                typer.echo(line, self._stream, color=self._has_colour)
            except BrokenPipeError:  # typer ends the command quietly, as `| head` expects
                raise
            except OSError as error:
                raise UsageError(f"cannot write the output: {error.strerror}") from None

    def say(self, *parts: str | Styled) -> None:
        """One line, from plain strings and (text, style) pairs. A style is bold, dim or a colour, or several."""
        self._write(fitted(parts, self.width))

    def say_command(self, indent: str, command: str) -> None:
        self._write([(fitted_command(indent, printable(command), self.width), "dim")])

    def say_markdown(self, text: str) -> None:
        from rich.markdown import Markdown

        self.as_console().print(Markdown(printable(text), hyperlinks=False))

    def as_console(self) -> "Console":
        from rich.console import Console

        # rich keeps bold under NO_COLOR; people who set it want no escape codes in their logs.
        return Console(file=self._stream, color_system="auto" if self._has_colour else None, width=self.width or 120)
