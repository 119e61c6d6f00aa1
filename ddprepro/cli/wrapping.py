"""Breaking lines between words, for a terminal. A log or a pipe gets whole lines, which can be searched."""

import os
import re
import textwrap
from collections.abc import Iterable
from typing import TextIO

from ddprepro.text import printable

Styled = tuple[str, str]

_NARROWEST = 20
_FIRST_COLUMN = re.compile(r" *(?:\S+(?: \S+)?  +(?=\S))?")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")


def screen_width(stream: TextIO | None) -> int | None:
    """COLUMNS is not asked: readline sets it for every child of a program that has loaded it, piped or not."""
    if not stream or not stream.isatty():
        return None
    return max(_NARROWEST, os.get_terminal_size(stream.fileno()).columns or 80)


def _wrap_line(line: str, width: int) -> str:
    """What is carried over stays under the line's second column, if it has one."""
    if len(line) <= width or line.lstrip().startswith("| "):  # a table's row
        return line
    lead = _FIRST_COLUMN.match(line)
    indent = " " * min(lead.end() if lead else 0, width // 2)
    return textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def fitted(parts: Iterable[str | Styled], width: int | None) -> list[Styled]:
    """Plain strings and (text, style) pairs, made printable, with line breaks where the width calls for them."""
    styled = [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]
    if width is None:
        return styled
    rest = "\n".join(_wrap_line(line, width) for line in "".join(text for text, _ in styled).split("\n"))
    wrapped = []
    for text, style in styled:  # wrapping changes only white space, so each part keeps its count of other characters
        own = re.match(rf"(?:\s*\S){{{len(''.join(text.split()))}}}", rest)
        end = own.end() if own else 0
        wrapped.append((rest[:end], style))
        rest = rest[end:]
    return [*wrapped, (rest, "")]


def fitted_command(indent: str, command: str, width: int | None) -> str:
    """After a '$ ', and broken so that it can still be pasted into a shell."""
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
