"""Finding the loops, conditions and jumps around a call, by parsing the user's source.

This is done while the job is recorded, because the source may be missing or changed when the recording is analysed.
A "path" in this module is a list of AST nodes: a function or a module, then each statement that encloses the next.
"""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddprepro.evidence.model import ControlFlow
from ddprepro.probe.protocol import Frame

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
_RANK_NAME = re.compile(
    r"(?i)(?<![a-z])(rank|is_main|is_master|(main|master)_process|global_zero|process_(zero|index))(?![a-z])"
)
# A test such as `local_rank != -1` only asks whether the job is distributed, so it is the same on every rank.
_IS_DISTRIBUTED_TEST = re.compile(r"(?i)rank\w* (([!=]=|>) -1|(>=|<) 0|is (not )?None)")
_POLLING_CALL = re.compile(r"sleep|wait|poll|get|open|acquire|exists|is_?\w+|time|monotonic|print|debug|info|warning")
_COLLECTIVE_CALL = re.compile(r"broadcast|reduce|gather")
_MATCHABLE_CALL = re.compile(r"broadcast|reduce|gather|scatter|barrier|all_to_all")
_AstPath = list[ast.AST]
_cached_parse = functools.lru_cache(32)(ast.parse)


def _parse_file(file: Path) -> ast.Module:
    """Parse a file. Return an empty module if that fails, as for a notebook cell or the syntax of a newer Python."""
    try:
        module: ast.Module = _cached_parse(file.read_bytes() if file.is_file() else b"")
        return module
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _statement_paths(path: _AstPath) -> Iterator[_AstPath]:
    """Yield the path of each statement inside the last node of `path`, but not inside nested functions or classes."""
    for child in ast.iter_child_nodes(path[-1]):
        if not isinstance(child, ast.expr):
            yield [*path, child]
            if not isinstance(child, _SCOPES):
                yield from _statement_paths([*path, child])


def _path_to_line(line: int, scope: ast.AST) -> _AstPath:
    """Return the path of the innermost statement on a line, starting from the function that contains it."""
    innermost = [scope]
    for path in _statement_paths([scope]):
        if isinstance(path[-1], ast.stmt) and path[-1].lineno <= line <= (path[-1].end_lineno or 0):
            innermost = path
    is_nested_scope = len(innermost) > 1 and isinstance(innermost[-1], _SCOPES)
    return _path_to_line(line, innermost[-1]) if is_nested_scope else innermost


def _variable_names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _mentions_rank(node: ast.expr) -> bool:
    return bool(_RANK_NAME.search(_IS_DISTRIBUTED_TEST.sub("", ast.unparse(node))))


def _starts_from_variable(loop: ast.For) -> bool:
    calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call) and len(node.args) > 1]
    return any(ast.unparse(call.func).endswith("range") and _variable_names(call.args[0]) for call in calls)


def _has_fixed_length(loop: ast.For, module: ast.AST) -> bool:
    """Return True if a loop is over a range that is the same on every rank.

    The arguments of the range must be constants, command-line options, or variables that are assigned only those.
    """

    def is_fixed(node: ast.expr, depth: int = 0) -> bool:
        if isinstance(node, ast.BinOp):
            return is_fixed(node.left, depth) and is_fixed(node.right, depth)
        if isinstance(node, ast.Name) and depth < 3:
            values = _assigned_values(node.id, module)
            return bool(values) and all(value and is_fixed(value, depth + 1) for value in values)
        if isinstance(node, ast.Attribute) and _variable_names(node) == {"args"}:
            uses = (use for use in ast.walk(module) if isinstance(use, ast.Attribute) and use.attr == node.attr)
            return not any(isinstance(use.ctx, ast.Store) for use in uses)
        return isinstance(node, ast.Constant)

    call = loop.iter
    return isinstance(call, ast.Call) and ast.unparse(call.func) == "range" and all(map(is_fixed, call.args))


def _assigned_values(name: str, module: ast.AST) -> list[ast.expr | None]:
    """Return each expression that is assigned to a name, and None for each binding that is not a plain assignment."""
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


def _is_rank_dependent_if(statement: ast.AST, scope: ast.AST) -> bool:
    """Return True for an `if` whose condition depends on the rank.

    The condition names the rank, or it uses a variable that is set from a comparison of the rank and is never passed
    to a collective.
    """
    if not isinstance(statement, ast.If):
        return False
    set_from_rank: set[str] = set()
    synchronized: set[str] = set()
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign):
            if any(isinstance(part, ast.Compare) and _mentions_rank(part) for part in ast.walk(node.value)):
                set_from_rank.update(*map(_variable_names, node.targets))
        elif isinstance(node, ast.Call) and _COLLECTIVE_CALL.search(ast.unparse(node.func)):
            synchronized |= _variable_names(node)
    return _mentions_rank(statement.test) or bool(_variable_names(statement.test) & (set_from_rank - synchronized))


def _collective_names(nodes: Iterable[ast.AST]) -> set[str]:
    calls = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Call))
    return set(filter(_MATCHABLE_CALL.search, (ast.unparse(call.func) for call in calls)))


def _is_two_sided(statement: ast.If, call_path: _AstPath) -> bool:
    """Return True if both branches have the same collectives as the call, as when one is written for the root."""
    names = _collective_names(call_path[-1:])
    return bool(names) and names == _collective_names(statement.body) == _collective_names(statement.orelse)


def _innermost_loop(path: _AstPath) -> ast.AST | None:
    return next((node for node in reversed(path) if isinstance(node, _LOOPS)), None)


def _add_enclosing_statements(flow: ControlFlow, file: str, call_path: _AstPath, module: ast.AST) -> None:
    """Add the loops, `if` statements and `try` statements that enclose the call."""
    for node in call_path[1:-1]:
        location = f"{file}:{getattr(node, 'lineno', 0)}"
        if isinstance(node, _LOOPS):
            flow.loops.append(location)
            flow.exits.extend(flow.skips)  # A statement that skips an inner loop counts as an exit from that loop.
            flow.skips.clear()
            flow.handlers.clear()
            if isinstance(node, ast.For) and _has_fixed_length(node, module):
                flow.counted.append(location)
            if isinstance(node, ast.For) and _starts_from_variable(node):
                flow.resumable.append(location)
            if isinstance(node, ast.While) and not isinstance(node.test, ast.Constant):
                flow.exits.append(location)
        elif isinstance(node, ast.If) and "__name__" not in _variable_names(node.test):
            flow.conditions.append(location)
            if _is_rank_dependent_if(node, call_path[0]):
                flow.rank_tests.append(location)
            if _is_two_sided(node, call_path):
                flow.two_sided.append(location)
            if flow.loops:
                flow.skips.append(location)
        elif isinstance(node, ast.Try):
            handlers = [f"{file}:{handler.lineno}" for handler in node.handlers if handler not in call_path]
            flow.skips.extend(handlers)
            flow.handlers.extend(handlers)
        elif isinstance(node, ast.ExceptHandler):
            flow.conditions.append(location)


def _add_early_returns(flow: ControlFlow, frame: Frame, call_path: _AstPath) -> None:
    """Add each guard such as `if rank != 0: return`, which makes the rest of its function rank-dependent."""
    for node in ast.iter_child_nodes(call_path[0]):
        if not isinstance(node, ast.If) or node in call_path or node.lineno >= frame.line:
            continue
        if isinstance(node.body[-1], ast.Return) and _is_rank_dependent_if(node, call_path[0]):
            flow.conditions.append(f"{frame.file}:{node.lineno}")
            flow.rank_tests.append(f"{frame.file}:{node.lineno}")


def _add_jumps(flow: ControlFlow, frame: Frame, call_path: _AstPath) -> None:
    """Add each `break`, `continue` and `return` that can leave a loop around the call, or skip the call."""
    for path in _statement_paths(call_path[:1]):
        jump = path[-1]
        if not isinstance(jump, ast.Break | ast.Continue | ast.Return):
            continue
        location = f"{frame.file}:{jump.lineno}"
        its_loop_has_call = _innermost_loop(path) in call_path
        any_loop_has_call = any(node in call_path for node in path if isinstance(node, _LOOPS))
        if (isinstance(jump, ast.Break) and its_loop_has_call) or (isinstance(jump, ast.Return) and any_loop_has_call):
            flow.exits.append(location)
            if any(_is_rank_dependent_if(node, call_path[0]) for node in path if node not in call_path):
                flow.rank_exits.append(location)
        elif jump.lineno < frame.line and flow.loops:
            returns_to_loop = isinstance(jump, ast.Return) and not _innermost_loop(call_path)
            if returns_to_loop or (isinstance(jump, ast.Continue) and its_loop_has_call):
                flow.skips.append(location)


def read_control_flow(stack: Iterable[Frame], base: Path) -> ControlFlow:
    """Return the control flow around all frames of a stack, outermost first. File names are relative to `base`."""
    flow = ControlFlow()
    for frame in stack:
        module = _parse_file(base / frame.file)
        call_path = _path_to_line(frame.line, module)
        _add_early_returns(flow, frame, call_path)
        _add_enclosing_statements(flow, frame.file, call_path, module)
        _add_jumps(flow, frame, call_path)
    return flow


def enclosing_while_loop(frame: Frame, base: Path) -> ast.While | None:
    """Return the innermost loop around the frame's line, if it is a `while` loop."""
    loop = _innermost_loop(_path_to_line(frame.line, _parse_file(base / frame.file)))
    return loop if isinstance(loop, ast.While) else None


def enclosing_loops(frame: Frame, base: Path) -> list[ast.For | ast.While] | None:
    """Return the loops around the frame's line in its function, the innermost last, or None if there is no source."""
    module = _parse_file(base / frame.file)
    loops = [node for node in _path_to_line(frame.line, module) if isinstance(node, _LOOPS)]
    return loops if module.body else None


def is_polling(frame: Frame, base: Path) -> bool:
    """Return True if the frame is in a `while` loop that only waits, and does nothing that could end the loop."""
    if not (loop := enclosing_while_loop(frame, base)):
        return False
    body = [node for statement in loop.body for node in ast.walk(statement)]
    called = [ast.unparse(node.func).rpartition(".")[2] for node in body if isinstance(node, ast.Call)]
    counters = {name for node in body if isinstance(node, ast.AugAssign) for name in _variable_names(node.target)}
    return all(map(_POLLING_CALL.fullmatch, called)) and not counters & _variable_names(loop.test)
