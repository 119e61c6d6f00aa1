"""Replaces batches, datasets and other tensors with random ones of the same shapes."""

import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.observation import Observation, observe
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Choices, Search
from ddprepro.reduce.syntax import Change, Edit, Tree, apply_edits, code_of, in_place_of, replace_with, statements_in

_BATCH_COUNTS = (1, 2, 8)
_MADE_BY_TORCH = re.compile(r"[\[(]*torch\.(rand|zeros|ones|arange|full|tensor)\w*\((?!.*\bfor\b(?! _ ))")
_IMPORTS_TORCH = re.compile(r"(?m)^import torch(\.[\w.]+)?$")


def _without_parentheses(code: str) -> str:
    """Return the code of a value as it is written on the right of an assignment."""
    return code[1:-1] if code.startswith("(") and not code.endswith(",)") else code


def _loop_over_batches(batch: str, count: int) -> Change:
    """Return the change that makes a loop go over generated batches. For one batch, no loop is left."""

    def change(loop: cst.For) -> Any:
        if count > 1:
            return loop.with_changes(iter=cst.parse_expression(f"[{batch} for _ in range({count})]"))
        assignment = cst.parse_statement(f"{code_of(loop.target)} = {_without_parentheses(batch)}")
        return in_place_of(loop, [assignment, *statements_in(loop.body)])

    return change


def _data_edits(path: str, tree: Tree, seen: Observation, with_activations: bool) -> Iterator[Edit]:
    for loop in tree.find(cst.For):
        if (batch := seen.generated(loop)) and not _MADE_BY_TORCH.match(code_of(loop.iter)):
            yield from (Edit.of(path, loop, _loop_over_batches(batch, count)) for count in _BATCH_COUNTS)
    for node in tree.find(cst.Call | cst.Subscript):
        code, parent = seen.generated(node, with_activations), tree.parent(node)
        if (
            not code
            or (isinstance(node, cst.Subscript) and " for _ in " not in code)
            or _MADE_BY_TORCH.match(code_of(node))
        ):
            continue
        if isinstance(parent, cst.Assign | cst.Return):
            yield Edit.of(path, node, replace_with(_without_parentheses(code)))
        elif isinstance(parent, cst.Arg) and (with_activations or " for _ in " in code):
            yield Edit.of(path, node, replace_with(code))


def _with_torch_imported(program: Program) -> Program:
    changed = {}
    for path, text in program.files.items():
        if "torch.rand" in text and not _IMPORTS_TORCH.search(text):
            place = re.search(r"(?m)^(import|from) torch\b", text) or re.search(r"(?m)^(?!from __future__)", text)
            position = place.start() if place else 0
            changed[path] = f"{text[:position]}import torch\n{text[position:]}"
    return program.with_files(changed)


def _generate(search: Search, with_activations: bool) -> None:
    seen = observe(search)
    edits = [edit for path, tree in seen.trees.items() for edit in _data_edits(path, tree, seen, with_activations)]
    search.choose(Choices(edits, lambda kept: _with_torch_imported(apply_edits(seen.program, seen.trees, kept))))


def generate_data(search: Search) -> None:
    _generate(search, with_activations=False)


def generate_inputs(search: Search) -> None:
    """Also replace the results of layers and models, so that the code that computes them can be deleted."""
    _generate(search, with_activations=True)
