"""Whether the code around a call would carry on after its error, read from the source."""

import ast
import functools
from pathlib import Path

from ddprepro.evidence.model import Frame


def _guarded_by(node: ast.AST) -> list[ast.stmt]:
    if isinstance(node, ast.Try) and any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
        return node.body
    if isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items):
        return node.body
    return []


@functools.lru_cache(maxsize=64)
def _guarded_spans(path: Path) -> list[tuple[int, int]] | None:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # a notebook's cell, or a newer Python's syntax
        return None
    return [(body[0].lineno, body[-1].end_lineno or 0) for body in map(_guarded_by, ast.walk(tree)) if body]


def may_catch(frame: Frame, base: Path) -> bool:
    spans = _guarded_spans(base / frame.file)
    return spans is None or any(first <= frame.line <= last for first, last in spans)
