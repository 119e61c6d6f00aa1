"""Wraps lines between words on a terminal. A log or a pipe gets whole lines, so that they can be searched."""

import os
import re
import textwrap
from collections.abc import Iterable
from typing import TextIO

from ddprepro.text import printable

Styled = tuple[str, str]  # a text and its style, such as "bold red"

_MIN_COLUMNS = 20
_FIRST_COLUMN = re.compile(r" *(?:\S+(?: \S+)?  +(?=\S))?")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")


def screen_width(stream: TextIO | None) -> int | None:
    """Return the width of the terminal, or None if the stream is not a terminal.

    COLUMNS is not used, because readline sets it for all child processes, even if their output goes to a pipe.
    """
    if not stream or not stream.isatty():
        return None
    return max(_MIN_COLUMNS, os.get_terminal_size(stream.fileno()).columns or 80)


def _wrap_line(line: str, width: int) -> str:
    """Wrap one line. If it has two columns, the continuation lines are indented to the second column."""
    if len(line) <= width or line.lstrip().startswith("| "):  # a row of a table is never wrapped
        return line
    first_column = _FIRST_COLUMN.match(line)
    indent = " " * min(first_column.end() if first_column else 0, width // 2)
    return textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def wrap_styled(parts: Iterable[str | Styled], width: int | None) -> list[Styled]:
    """Return the parts of a line as printable (text, style) pairs, with line breaks added to fit the width."""
    styled = [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]
    if width is None:
        return styled
    rest = "\n".join(_wrap_line(line, width) for line in "".join(text for text, _ in styled).split("\n"))
    wrapped = []
    for text, style in styled:  # wrapping changes only white space, so counting other characters finds each part
        match = re.match(rf"(?:\s*\S){{{len(''.join(text.split()))}}}", rest)
        end = match.end() if match else 0
        wrapped.append((rest[:end], style))
        rest = rest[end:]
    return [*wrapped, (rest, "")]


def wrap_command(indent: str, command: str, width: int | None) -> str:
    """Return the command after a "$ ", wrapped with backslashes so that it can still be pasted into a shell."""
    if width is None or len(f"{indent}$ {command}") <= width:
        return f"{indent}$ {command}"
    first, *words = _SHELL_WORD.findall(command) or [""]
    lines = [f"{indent}$ {first}"]
    for word in words:
        if len(f"{lines[-1]} {word} \\") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(" " * min(len(indent) + 2, max(0, width - len(word) - 2)) + word)
    return " \\\n".join(lines)
