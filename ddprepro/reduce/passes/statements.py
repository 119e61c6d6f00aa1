"""Deletes statements, and replaces compound statements with their bodies."""

import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.observation import Observation, observe
from ddprepro.reduce.passes.offer import offer_edits, offer_in_each_file
from ddprepro.reduce.program import SCRIPT, Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import (
    Edit,
    Tree,
    called_name,
    is_main_guard,
    only_statement,
    remove,
    statements_in,
    trees_of,
)

_OUTPUT_CALLS = {"print", "debug", "info", "warning", "log", "add_scalar", "set_postfix", "set_description"}


def in_place_of(statement: Any, replacement: list[Any]) -> Any:
    """Return what a change gives to replace a statement with several. They take over its blank lines."""
    if not replacement:
        return cst.RemoveFromParent()
    return cst.FlattenSentinel([replacement[0].with_changes(leading_lines=statement.leading_lines), *replacement[1:]])


def _keep_body(statement: Any) -> Any:
    final = statements_in(statement.finalbody.body) if getattr(statement, "finalbody", None) else []
    return in_place_of(statement, statements_in(statement.body) + final)


def _keep_else(statement: Any) -> Any:
    branch = statement.orelse
    return in_place_of(
        statement, statements_in(branch.body) if isinstance(branch, cst.Else) else [branch] if branch else []
    )


def _not_run(path: str, tree: Tree, seen: Observation) -> Iterator[Edit]:
    def has_run(part: cst.CSTNode | None) -> bool:
        return part is not None and any(map(seen.has_run, tree.statements(part)))

    for statement in tree.statements():
        block = tree.parent(statement)
        if isinstance(block, cst.IndentedBlock) and not has_run(block):
            # The header of such a block is left for other edits. An empty handler would hide errors.
            owner = tree.parent(block)
            if isinstance(owner, cst.FunctionDef) and seen.has_run(owner):
                yield Edit.of(path, statement, remove)
        elif not seen.has_run(statement) or (
            isinstance(statement, cst.For | cst.While)
            and isinstance(statement.body, cst.IndentedBlock)
            and not has_run(statement)
        ):
            yield Edit.of(path, statement, remove)
    for branch in tree.find(cst.If):
        is_elif = isinstance(tree.parent(branch), cst.If)
        if isinstance(branch.body, cst.IndentedBlock) and not has_run(branch.body):
            yield Edit.of(path, branch, (lambda node: node.orelse or remove(node)) if is_elif else _keep_else)
        elif isinstance(branch.orelse, cst.Else) and not has_run(branch.orelse):
            yield Edit.of(path, branch.orelse, remove)


def delete_not_run(search: Search) -> None:
    """Delete the statements that no process has run. The parts of one function are kept or deleted together."""
    seen = observe(search)
    by_block: dict[cst.CSTNode, Edit] = {}
    for path, tree in seen.trees.items() if seen.facts else ():
        for edit in _not_run(path, tree, seen):
            node = edit.changes[0][1]
            by_block.setdefault(node if seen.has_run(node) else tree.parent(node), Edit([])).changes.extend(
                edit.changes
            )
    offer_edits(search, by_block.values(), together=True)


def delete_output(search: Search) -> None:
    """Delete the statements that only print or log."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for statement in tree.statements():
            small = only_statement(statement)
            if (
                isinstance(small, cst.Expr)
                and isinstance(small.value, cst.Call)
                and called_name(small.value) in _OUTPUT_CALLS
            ):
                yield Edit.of(path, statement, remove)

    offer_in_each_file(search, find, together=True)


def _last_first(trees: dict[str, Tree]) -> Iterator[tuple[str, cst.CSTNode]]:
    """Yield the statements in roughly the reverse of the order in which they run, and a call before its function.

    A statement is then tried after those that need it, so that one pass can delete them all.
    """
    definitions: dict[str, list[tuple[str, Any]]] = {}
    for path, tree in trees.items():
        found: list[cst.FunctionDef | cst.ClassDef] = tree.find(cst.FunctionDef | cst.ClassDef)
        for definition in found:
            definitions.setdefault(definition.name.value, []).append((path, definition))
    visited: set[cst.CSTNode] = set()

    def visit(path: str, statement: cst.CSTNode) -> Iterator[tuple[str, cst.CSTNode]]:
        if statement in visited:
            return
        visited.add(statement)
        yield path, statement
        tree = trees[path]
        for inner in sorted(reversed(tree.statements(statement)), key=lambda node: len(list(tree.ancestors(node)))):
            yield from visit(path, inner)
        for name in tree.find(cst.Name, statement):
            for entry in definitions.get(name.value, []):
                yield from visit(*entry)

    for path in sorted(trees, key=lambda path: path != SCRIPT):
        for statement in reversed(trees[path].module.body):
            yield from visit(path, statement)


def delete_statements(search: Search) -> None:
    """Try to delete each statement. Imports are left to `delete_unused`, because a warm start hides their effects."""
    trees = trees_of(search.best)

    def is_needless(edit: Edit, best: Program) -> bool:
        """Return True for a statement of a top-level definition that is no longer used."""
        path, node, _ = edit.changes[0]
        *_, outermost, _ = node, *trees[path].ancestors(node)
        if outermost is node or not isinstance(outermost, cst.FunctionDef | cst.ClassDef) or outermost.decorators:
            return False
        return sum(len(re.findall(rf"\b{outermost.name.value}\b", text)) for text in best.files.values()) < 2

    def is_deletable(path: str, node: cst.CSTNode) -> bool:
        small = only_statement(node)
        if isinstance(small, cst.Import | cst.ImportFrom):
            return len(trees) > 1 and isinstance(small.names, cst.ImportStar)
        return not isinstance(small, cst.Pass)

    edits = [Edit.of(path, node, remove) for path, node in _last_first(trees) if is_deletable(path, node)]
    offer_edits(search, edits, is_needless=is_needless)


def unwrap_blocks(search: Search) -> None:
    """Replace each `if`, loop, `with` and `try` with one of its bodies. A script that spawns needs its main guard."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for statement in tree.statements():
            if isinstance(statement, cst.If | cst.For | cst.While | cst.With | cst.Try) and not is_main_guard(
                statement
            ):
                yield Edit.of(path, statement, _keep_body)
                if isinstance(statement, cst.If) and statement.orelse:
                    yield Edit.of(path, statement, _keep_else)
                    yield Edit.of(path, statement.orelse, remove)

    offer_in_each_file(search, find)
