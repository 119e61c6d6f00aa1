"""Tidies the layout of a reduced file. Nothing here changes what the code does."""

import ast
import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import libcst as cst

from ddprepro.reduce.marks import CELL_START, MARK, logical_lines
from ddprepro.reduce.syntax import Change, Definition, only_statement, parse, remove

_MAX_LINE_LENGTH = 110


def without_comments(text: str) -> str:
    """Remove the comments, which describe code that will be gone. Marks and the starts of cells stay."""
    tree = parse(text)
    changes: dict[cst.CSTNode, Change] = {}
    for header in tree.find(cst.If):  # In `if(x):`, the parentheses are part of what may be replaced.
        changes[header] = lambda node: node.with_changes(whitespace_before_test=cst.SimpleWhitespace(" "))
    for comment in tree.find(cst.Comment):
        line = tree.parent(comment)
        if mark := MARK.search(comment.value):
            changes[comment] = lambda _, mark=mark: cst.Comment(mark[0])  # type: ignore[misc]
        elif not isinstance(line, cst.EmptyLine):
            changes[line] = lambda _: cst.TrailingWhitespace()
        elif not comment.value.startswith(CELL_START):
            changes[line] = remove
    return tree.edited(changes)


def _spaced(statements: Sequence[Any], around_definitions: int) -> list[Any]:
    """Return the statements with the usual blank lines, and without a `pass` that is not needed."""
    kept = [statement for statement in statements if not isinstance(only_statement(statement), cst.Pass)]
    spaced = []
    for index, statement in enumerate(kept):
        comments = [line for line in statement.leading_lines if line.comment][-1:]
        blanks = int(any(not line.comment for line in statement.leading_lines))
        if isinstance(statement, Definition) or isinstance(kept[index - 1], Definition):
            blanks = around_definitions
        lines = [cst.EmptyLine(indent=False) for _ in range(blanks if index else 0)]
        spaced.append(statement.with_changes(leading_lines=[*lines, *comments]))
    return spaced


def _joined(lines: list[str]) -> str | None:
    """Return the lines of a statement as one line, or None if that is too long or has another meaning."""
    line = lines[0]
    for piece in map(str.strip, lines[1:]):
        line = line.removesuffix("\\").rstrip()
        if piece[:1] in ("]", "}") or (piece[:1] == ")" and not re.search(r"(?<![\w)\]])\([^(),]*,$", line)):
            line = line.removesuffix(",")
        line += piece if line.endswith(("(", "[", "{")) or piece[:1] in ("", ")", "]", "}", ".") else f" {piece}"
    return line if len(MARK.sub("", line)) <= _MAX_LINE_LENGTH else None


def _with_short_statements_joined(text: str) -> str:
    with contextlib.suppress(SyntaxError):  # The job's Python may be newer than ddprepro's.
        meaning = ast.dump(ast.parse(text))
        for span in reversed(logical_lines(text)):
            lines = text.split("\n")
            if len(span) > 1 and (line := _joined(lines[span[0] - 1 : span[-1]])):
                shorter = "\n".join([*lines[: span[0] - 1], line, *lines[span[-1] :]])
                with contextlib.suppress(SyntaxError):
                    text = shorter if ast.dump(ast.parse(shorter)) == meaning else text
    return text


@functools.lru_cache(64)
def tidy(text: str) -> str:
    tree = parse(text)
    changes: dict[cst.CSTNode, Change] = {
        block: lambda block: block.with_changes(body=_spaced(block.body, 1), footer=[])
        for block in tree.find(cst.IndentedBlock)
    }
    changes[tree.module] = lambda module: module.with_changes(body=_spaced(module.body, 2), header=[], footer=[])
    code = _with_short_statements_joined(tree.edited(changes)).strip("\n")
    return f"{code}\n" if code else ""
