"""Styled lines without rich, whose import is a tenth of the time that list and diagnose may take."""

import os
import sys

import typer

from ddprepro.report.wrapping import Styled, fitted, screen_width


def print_styled(*parts: str | Styled) -> None:
    """Prints one line, from plain strings and (text, style) pairs. A style is bold, dim or a colour, or several."""
    line = ""
    for text, style in fitted(parts, screen_width(sys.stdout)):
        words = set() if os.environ.get("NO_COLOR") else set(style.split())
        colour = next(iter(words - {"bold", "dim"}), None)
        bold, dim = "bold" in words or None, "dim" in words or None
        line += typer.style(text, fg=colour, bold=bold, dim=dim) if words else text
    typer.echo(line)  # which drops the styles off a terminal
