"""Deciding for `attach` whether a rank that is always seen in one line stays there, or returns to it in a loop.

A host that waits for its GPU looks the same in both cases, so the evidence must come from the loops around the line.
"""

import ast
from pathlib import Path

from ddprepro.check.grouping import group_by
from ddprepro.check.record.control_flow import enclosing_loops
from ddprepro.check.record.py_spy import Snapshot
from ddprepro.probe.library_frames import is_library_file, is_standard_library_file


def _assigned_names(loop: ast.AST) -> set[str]:
    """Return the names that a loop assigns, apart from those that only a loop inside it does."""
    inner_loops = [node for node in ast.walk(loop) if isinstance(node, ast.For | ast.While) and node is not loop]
    own_nodes = set(ast.walk(loop)).difference(*map(ast.walk, inner_loops))
    return {node.id for node in own_nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _calls_backward(loop: ast.AST) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in ast.walk(loop))


def have_variables_changed(snapshots: list[Snapshot]) -> bool:
    """Return True if a local variable was assigned between two snapshots that have the same stack.

    Python's own library is left out, because its waits poll in loops of their own.
    """
    for first, *others in group_by(snapshots, lambda snapshot: tuple(snapshot.stack)):
        depths = [depth for depth, frame in enumerate(first.stack) if not is_standard_library_file(frame.file)]
        if any(other.variables[depth] != first.variables[depth] for other in others for depth in depths):
            return True
    return False


def would_show_an_iteration(snapshot: Snapshot, base: Path, counts_backward_passes: bool) -> bool:
    """Return True if ddprepro would have noticed it if the rank had left its line and come back to it.

    That is so if the innermost loop runs a backward pass, or has a counter that py-spy can read. A counter at 0 may
    belong to a loop that is entered again and again, and so may a library's loop over a model's parameters. The loop
    around it then decides.
    """
    for frame, variables in reversed(list(zip(snapshot.stack, snapshot.variables, strict=True))):
        loops, is_library = enclosing_loops(frame, base), is_library_file(frame.file)
        if loops is None and not is_library:
            return False
        for loop in reversed(loops or []):
            values = [variables[name] for name in _assigned_names(loop) if name in variables]
            counters = [value for value in values if isinstance(value, int)]
            if any(counters) or (counts_backward_passes and _calls_backward(loop)):
                return True
            if not (counters or (values and is_library)):
                return False
    return True
