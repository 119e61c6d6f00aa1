"""Puts in the values of arguments and configuration files, and replaces data with generated tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.imports import imported_names
from ddprepro.reduce.observation import Observation, observe
from ddprepro.reduce.passes.offer import offer_edits
from ddprepro.reduce.passes.statements import in_place_of
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Choices, Search
from ddprepro.reduce.syntax import Edit, Tree, apply_edits, code_of, replace_with, statements_in

_SETTINGS_OF_MODULES = re.compile(r"os\.(environ|getenv|path\.join)\b|sys\.argv\b")
_SET_BY_LAUNCHER = re.compile(r"(?i)world|rank|master")
_MAX_BATCHES = (2, 8)


def _chain(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return an expression such as a.b["c"].d(), and each shorter one that it starts with."""
    inner = (
        node.func
        if isinstance(node, cst.Call)
        else node.value
        if isinstance(node, cst.Attribute | cst.Subscript)
        else None
    )
    return [node, *(_chain(inner) if inner else [])]


def _settings(tree: Tree, seen: Observation) -> dict[cst.CSTNode, str]:
    """Return the outermost expressions that look up a constant, such as args.lr, with the code of each constant."""
    modules = {
        name.variable.partition(".")[0] for name in imported_names(tree) if not seen.program.is_own_module(name.module)
    }
    found: dict[cst.CSTNode, str] = {}
    expressions: list[cst.CSTNode] = tree.find(cst.Attribute | cst.Subscript | cst.Call | cst.FormattedString)
    for node in expressions:
        constant, chain = seen.constant(node), _chain(node)
        if constant is None or any(ancestor in found for ancestor in tree.ancestors(node)):
            continue
        code = code_of(node)
        is_assigned = isinstance(tree.parent(node), cst.Assign | cst.AnnAssign)
        if code_of(chain[-1]) in modules and not _SETTINGS_OF_MODULES.match(code) and not constant.startswith("{"):
            continue
        if isinstance(node, cst.Call) and (constant == "None" or not (is_assigned or len(chain) > 2)):
            continue
        is_from_launcher = _SET_BY_LAUNCHER.search(code) and (seen.program.launcher == "torchrun" or "environ" in code)
        if not is_from_launcher and not any(map(seen.is_tensor, chain)):
            found[node] = constant
    return found


def _overridden_defaults(path: str, tree: Tree, seen: Observation) -> Iterator[Edit]:
    """Yield edits that assign each top-level variable the value that it has wherever it is read."""
    reads = defaultdict(set)
    for name in tree.reads():
        if seen.has_run(name):
            reads[name.value].add(seen.constant(name))
    for assignment in tree.find(cst.Assign):
        target = assignment.targets[0].target
        if isinstance(target, cst.Name) and isinstance(tree.parent(tree.parent(assignment)), cst.Module):
            constants = reads.pop(target.value, set())
            is_from_launcher = _SET_BY_LAUNCHER.search(code_of(assignment))
            if len(constants) == 1 and (constant := constants.pop()) and not is_from_launcher:
                if constant != code_of(assignment.value).replace("'", '"'):
                    yield Edit.of(path, assignment.value, replace_with(constant))


def _as_operand(tree: Tree, node: cst.CSTNode, constant: str) -> str:
    needs_parentheses = isinstance(tree.parent(node), cst.Attribute | cst.BinaryOperation) and constant[0] == "-"
    is_number_before_dot = isinstance(tree.parent(node), cst.Attribute) and constant[0].isdigit()
    return f"({constant})" if needs_parentheses or is_number_before_dot else constant


def put_in_values(search: Search) -> None:
    seen = observe(search)
    edits: list[Edit] = []
    for path, tree in seen.trees.items():
        edits += _overridden_defaults(path, tree, seen)
        for node, constant in _settings(tree, seen).items():
            edits.append(Edit.of(path, node, replace_with(_as_operand(tree, node, constant))))
    offer_edits(search, edits, together=True)


def _loop_over_batches(batch: str, count: int) -> Any:
    """Return the change that makes a loop go over generated batches. For one batch, no loop is left."""

    def change(loop: cst.For) -> Any:
        if count > 1:
            return loop.with_changes(iter=cst.parse_expression(f"[{batch} for _ in range({count})]"))
        value = batch[1:-1] if isinstance(loop.target, cst.Tuple) and batch[-2] != "," else batch
        return in_place_of(loop, [cst.parse_statement(f"{code_of(loop.target)} = {value}"), *statements_in(loop.body)])

    return change


def _data_edits(path: str, tree: Tree, seen: Observation) -> Iterator[Edit]:
    def is_generated(node: cst.CSTNode) -> bool:
        return bool(re.match(r"[\[(]*torch\.(rand|zeros|ones|arange|full|tensor)", code_of(node)))

    for loop in tree.find(cst.For):
        if (batch := seen.generated(loop)) and not is_generated(loop.iter):
            yield from (Edit.of(path, loop, _loop_over_batches(batch, count)) for count in (1, *_MAX_BATCHES))
    for call in tree.find(cst.Call):
        parent = tree.parent(call)
        if (code := seen.generated(call)) and not is_generated(call) and not isinstance(parent, cst.Expr):
            is_unpacked = isinstance(parent, cst.Assign) and isinstance(parent.targets[0].target, cst.Tuple)
            if isinstance(parent, cst.Assign | cst.Return) or " for _ in " in code:
                yield Edit.of(
                    path,
                    call,
                    replace_with(code[1:-1] if is_unpacked and code[-2] != "," and " for " not in code else code),
                )


def _with_torch_imported(program: Program) -> Program:
    needed = re.compile(r"\btorch\.rand")
    missing = {
        path: text
        for path, text in program.files.items()
        if needed.search(text) and not re.search(r"(?m)^import torch(\.[\w.]+)?$", text)
    }
    place = re.compile(
        r"(?m)^(?=(?:import|from) (?!__future__)\S*torch)|\A(?!from __future__)(?![\s\S]*^(?:import|from) \S*torch)"
    )
    return program.with_files({path: place.sub("import torch\n", text, count=1) for path, text in missing.items()})


def generate_data(search: Search) -> None:
    """Replace batches, datasets and loaded tensors with random ones of the same shapes."""
    seen = observe(search)
    edits = [edit for path, tree in seen.trees.items() for edit in _data_edits(path, tree, seen)]
    search.choose(Choices(edits, lambda kept: _with_torch_imported(apply_edits(seen.program, seen.trees, kept))))
