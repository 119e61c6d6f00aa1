"""Reading the way to a call from the user's source, while it is at hand: the loops and the conditions around it."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddprepro.evidence.model import ControlFlow
from ddprepro.probe.protocol import Frame

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
_NAMES_A_RANK = re.compile(r"(?i)(?<![a-z])(rank|is_main|is_master|main_process|master_process|global_zero)(?![a-z])")
_IS_DISTRIBUTED = re.compile(r"(?i)rank\w* (([!=]=|>) -1|(>=|<) 0|is (not )?None)")  # the same on every rank
_PASSES_TIME = re.compile(r"sleep|wait|poll|get|open|acquire|exists|is_?\w+|time|monotonic|print|debug|info|warning")
_SHARES_A_VALUE = re.compile(r"broadcast|reduce|gather")

# A statement, after those around it in its own function. The first is the function, or the module.
_Path = list[ast.AST]


_parse = functools.lru_cache(32)(ast.parse)


def _parsed(path: Path) -> ast.Module:
    try:
        module: ast.Module = _parse(path.read_bytes() if path.is_file() else b"")
        return module
    except (OSError, SyntaxError, ValueError, RecursionError):  # a notebook's cell, or a newer Python's syntax
        return ast.Module([], [])


def _statements(path: _Path) -> Iterator[_Path]:
    """Each one inside the last of the path, without those of the functions that it defines."""
    for child in ast.iter_child_nodes(path[-1]):
        if not isinstance(child, ast.expr):
            yield [*path, child]
            if not isinstance(child, _SCOPES):
                yield from _statements([*path, child])


def _path_to(line: int, scope: ast.AST) -> _Path:
    found = [scope]
    for path in _statements([scope]):
        if isinstance(path[-1], ast.stmt) and path[-1].lineno <= line <= (path[-1].end_lineno or 0):
            found = path
    return _path_to(line, found[-1]) if len(found) > 1 and isinstance(found[-1], _SCOPES) else found


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _names_a_rank(node: ast.expr) -> bool:
    return bool(_NAMES_A_RANK.search(_IS_DISTRIBUTED.sub("", ast.unparse(node))))


def _starts_from_a_variable(loop: ast.For) -> bool:
    calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call) and len(node.args) > 1]
    return any(ast.unparse(call.func).endswith("range") and _names(call.args[0]) for call in calls)


def _is_counted(loop: ast.For, module: ast.AST) -> bool:
    """It goes over a range that is the same on every rank: of numbers, of options, or of names given only those."""

    def is_fixed(node: ast.expr, depth: int = 0) -> bool:
        if isinstance(node, ast.BinOp):
            return is_fixed(node.left, depth) and is_fixed(node.right, depth)
        if isinstance(node, ast.Name) and depth < 3:
            values = _values_given(node.id, module)
            return bool(values) and all(value and is_fixed(value, depth + 1) for value in values)
        if isinstance(node, ast.Attribute) and _names(node) == {"args"}:
            stores = (one for one in ast.walk(module) if isinstance(one, ast.Attribute) and one.attr == node.attr)
            return not any(isinstance(one.ctx, ast.Store) for one in stores)
        return isinstance(node, ast.Constant)

    call = loop.iter
    return isinstance(call, ast.Call) and ast.unparse(call.func) == "range" and all(map(is_fixed, call.args))


def _values_given(name: str, module: ast.AST) -> list[ast.expr | None]:
    """None for each time that the name is bound in any way but a plain assignment."""
    values: dict[ast.AST, ast.expr] = {}
    bindings: list[ast.AST] = []
    for node in ast.walk(module):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                values[target] = node.value
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    values.update(zip(target.elts, node.value.elts, strict=False))
        is_stored = isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        if is_stored or (isinstance(node, ast.arg) and node.arg == name):
            bindings.append(node)
    return [values.get(binding) for binding in bindings]


def _looks_at_the_rank(test: ast.expr, scope: ast.AST) -> bool:
    """Itself, or through a variable that is set from a comparison of the rank and is never shared afterwards."""
    by_rank: set[str] = set()
    shared: set[str] = set()
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign):
            comparisons = (part for part in ast.walk(node.value) if isinstance(part, ast.Compare))
            if any(map(_names_a_rank, comparisons)):
                by_rank.update(*map(_names, node.targets))
        elif isinstance(node, ast.Call) and _SHARES_A_VALUE.search(ast.unparse(node.func)):
            shared |= _names(node)
    return _names_a_rank(test) or bool(_names(test) & (by_rank - shared))


def _nearest_loop(path: _Path) -> ast.AST | None:
    return next((node for node in reversed(path) if isinstance(node, _LOOPS)), None)


def _note_enclosing(found: ControlFlow, file: str, way: _Path, module: ast.AST) -> None:
    for node in way[1:-1]:
        if isinstance(node, _LOOPS):
            found.loops.append(f"{file}:{node.lineno}")
            found.exits.extend(found.skips)  # to pass over an inner loop is to leave it
            found.skips.clear()
            found.handlers.clear()
            if isinstance(node, ast.For) and _is_counted(node, module):
                found.counted.append(f"{file}:{node.lineno}")
            if isinstance(node, ast.For) and _starts_from_a_variable(node):
                found.resumable.append(f"{file}:{node.lineno}")
            if isinstance(node, ast.While) and not isinstance(node.test, ast.Constant):
                found.exits.append(f"{file}:{node.lineno}")
        elif isinstance(node, ast.If) and "__name__" not in _names(node.test):
            found.conditions.append(f"{file}:{node.lineno}")
            if _looks_at_the_rank(node.test, way[0]):
                found.rank_tests.append(f"{file}:{node.lineno}")
            if found.loops:
                found.skips.append(f"{file}:{node.lineno}")
        elif isinstance(node, ast.Try):
            handlers = [f"{file}:{handler.lineno}" for handler in node.handlers if handler not in way]
            found.skips.extend(handlers)
            found.handlers.extend(handlers)
        elif isinstance(node, ast.ExceptHandler):
            found.conditions.append(f"{file}:{node.lineno}")


def _note_guards(found: ControlFlow, file: str, way: _Path, line: int) -> None:
    """What follows `if rank != 0: return` in a function is under that test too."""
    for node in ast.iter_child_nodes(way[0]):
        is_guard = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return) and node not in way
        if is_guard and isinstance(node, ast.If) and node.lineno < line and _looks_at_the_rank(node.test, way[0]):
            found.conditions.append(f"{file}:{node.lineno}")
            found.rank_tests.append(f"{file}:{node.lineno}")


def _note_jumps(found: ControlFlow, file: str, way: _Path, line: int) -> None:
    for path in _statements(way[:1]):
        jump, loop = path[-1], _nearest_loop(path)
        if not isinstance(jump, ast.Break | ast.Continue | ast.Return):
            continue
        in_our_loops = any(node in way for node in path if isinstance(node, _LOOPS))
        if (isinstance(jump, ast.Break) and loop in way) or (isinstance(jump, ast.Return) and in_our_loops):
            found.exits.append(f"{file}:{jump.lineno}")
            if any(
                isinstance(node, ast.If) and _looks_at_the_rank(node.test, way[0]) for node in path if node not in way
            ):
                found.rank_exits.append(f"{file}:{jump.lineno}")
        elif jump.lineno < line and found.loops:
            returns_to_a_loop = isinstance(jump, ast.Return) and not _nearest_loop(way)
            if returns_to_a_loop or (isinstance(jump, ast.Continue) and loop in way):
                found.skips.append(f"{file}:{jump.lineno}")


def surroundings(stack: Iterable[Frame], base: Path) -> ControlFlow:
    found = ControlFlow()
    for frame in stack:
        module = _parsed(base / frame.file)
        way = _path_to(frame.line, module)
        _note_guards(found, frame.file, way, frame.line)
        _note_enclosing(found, frame.file, way, module)
        _note_jumps(found, frame.file, way, frame.line)
    return found


def _loop_around(frame: Frame, base: Path) -> ast.AST | None:
    return _nearest_loop(_path_to(frame.line, _parsed(base / frame.file)))


def is_in_a_while_loop(frame: Frame, base: Path) -> bool:
    return isinstance(_loop_around(frame, base), ast.While)


def is_polling(frame: Frame, base: Path) -> bool:
    """It is in a loop that does nothing to end itself."""
    loop = _loop_around(frame, base)
    if not isinstance(loop, ast.While):
        return False
    body = [node for statement in loop.body for node in ast.walk(statement)]
    called = [ast.unparse(node.func).rpartition(".")[2] for node in body if isinstance(node, ast.Call)]
    counts = any(isinstance(node, ast.AugAssign) and _names(node.target) & _names(loop.test) for node in body)
    return all(map(_PASSES_TIME.fullmatch, called)) and not counts
