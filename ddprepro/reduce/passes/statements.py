"""Deletes statements, and replaces compound statements with their bodies."""

import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.observation import Observation, observe
from ddprepro.reduce.passes.offer import offer_edits, offer_in_each_file
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import (
    Definition,
    Edit,
    Tree,
    called_name,
    in_place_of,
    is_main_guard,
    only_statement,
    remove,
    statements_in,
)

_OUTPUT_CALLS = {"print", "debug", "info", "warning", "log", "add_scalar", "set_postfix", "set_description"}


def _keep_body(statement: Any) -> Any:
    final = statements_in(statement.finalbody.body) if getattr(statement, "finalbody", None) else []
    body = [inner for inner in statements_in(statement.body) if not isinstance(only_statement(inner), cst.Break)]
    is_loop = isinstance(statement, cst.For | cst.While)
    return in_place_of(statement, body if is_loop else statements_in(statement.body) + final)


def _keep_else(statement: cst.If) -> Any:
    if isinstance(statement.orelse, cst.Else):
        return in_place_of(statement, statements_in(statement.orelse.body))
    return in_place_of(statement, [statement.orelse] if statement.orelse else [])


def _not_run(path: str, tree: Tree, seen: Observation) -> Iterator[Edit]:
    """Yield an edit for the statements of each block that did not run, and for each branch that was never taken."""

    def is_skipped(part: cst.CSTNode) -> bool:
        inner = tree.statements(part)
        return bool(inner) and not any(map(seen.has_run, inner))

    for block in tree.find(cst.Module | cst.IndentedBlock):
        # Another block that did not run is deleted with its header. An empty handler would hide errors.
        is_function = block is not tree.module and isinstance(tree.parent(block), cst.FunctionDef)
        if not is_skipped(block) or (is_function and seen.has_run(tree.parent(block))):
            loops = [node for node in block.body if isinstance(node, cst.For | cst.While) and is_skipped(node.body)]
            yield Edit([(path, node, remove) for node in block.body if node in loops or not seen.has_run(node)])
    for branch in tree.find(cst.If):
        is_elif = isinstance(tree.parent(branch), cst.If)
        if is_skipped(branch.body):
            yield Edit.of(path, branch, (lambda node: node.orelse or remove(node)) if is_elif else _keep_else)
        elif isinstance(branch.orelse, cst.Else) and is_skipped(branch.orelse):
            yield Edit.of(path, branch.orelse, remove)


def delete_not_run(search: Search) -> None:
    """Delete the statements that no process has run."""
    seen = observe(search)
    if seen.facts:
        offer_in_each_file(search, lambda path, tree: _not_run(path, tree, seen), together=True)


def delete_output(search: Search) -> None:
    """Delete the statements that only print or log."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for statement in tree.find(cst.Expr):
            if isinstance(statement.value, cst.Call) and called_name(statement.value) in _OUTPUT_CALLS:
                yield Edit.of(path, statement, remove)

    offer_in_each_file(search, find, together=True)


def _last_first(seen: Observation) -> list[tuple[str, cst.CSTNode]]:
    """Return the statements in the reverse of the order in which they first ended.

    A statement then comes after those that need it, and before its own parts and the functions that it calls. So one
    pass can delete them all. A statement has ended when the next one of its block starts.
    """
    starts = {node: position for position, node in enumerate(seen.facts)}
    ends: dict[tuple[str, cst.CSTNode], float] = {}
    for path, tree in seen.trees.items():
        for block in tree.find(cst.Module | cst.IndentedBlock):
            for statement, following in zip(block.body, [*block.body[1:], None], strict=False):
                end: float = max(starts.get(inner, len(starts)) for inner in tree.statements(statement))
                if following in starts and not isinstance(statement, Definition):
                    end = max(end, starts[following] - 0.5)
                ends[path, statement] = end
    return sorted(ends, key=lambda entry: -ends[entry])


def delete_statements(search: Search) -> None:
    """Try to delete each statement. Imports are left to `delete_unused`, because a warm start hides their effects."""
    seen = observe(search)

    def is_needless(edit: Edit, best: Program) -> bool:
        """Return True for a statement in a function or class that is no longer used."""
        path, node, _ = edit.changes[0]
        for owner in seen.trees[path].ancestors(node):
            if isinstance(owner, Definition) and not owner.decorators:
                counts = [
                    len(re.findall(rf"\b{owner.name.value}\b", "\n".join(version.files.values())))
                    for version in (seen.program, best)
                ]
                if counts[1] < 2 <= counts[0]:
                    return True
        return False

    def is_deletable(node: cst.CSTNode) -> bool:
        small = only_statement(node)
        if isinstance(small, cst.Import | cst.ImportFrom):
            return isinstance(small.names, cst.ImportStar)
        return not isinstance(small, cst.Pass)

    edits = [Edit.of(path, node, remove) for path, node in _last_first(seen) if is_deletable(node)]
    offer_edits(search, edits, is_needless=is_needless)


def unwrap_blocks(search: Search) -> None:
    """Replace each `if`, loop, `with` and `try` with one of its bodies. A script that spawns needs its main guard."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for statement in tree.statements():
            is_block = isinstance(statement, cst.If | cst.For | cst.While | cst.With | cst.Try)
            if is_block and not is_main_guard(statement):
                yield Edit.of(path, statement, _keep_body)
                if isinstance(statement, cst.If) and statement.orelse:
                    yield Edit.of(path, statement, _keep_else)
                    yield Edit.of(path, statement.orelse, remove)

    offer_in_each_file(search, find)
