"""Removes unused parameters with their arguments, and inlines short functions that are called once."""

from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.passes.offer import offer_edits
from ddprepro.reduce.passes.statements import in_place_of
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import Edit, Tree, called_name, code_of, only_statement, remove, statements_in, trees_of

_MAX_INLINED_STATEMENTS = 3


def _argument_for(items: Any, position: int, name: str) -> list[Any]:
    """Return the argument that a call passes for a parameter, as a list of one or none."""
    by_keyword = [item for item in items if getattr(item, "keyword", None) and item.keyword.value == name]
    return by_keyword or [item for item in items[position : position + 1] if not getattr(item, "keyword", None)]


def _arguments_passed(call: cst.Call, function: str, position: int, name: str) -> list[cst.CSTNode] | None:
    """Return the nodes that pass a parameter in a call, or None if the call does not call or spawn the function."""
    if called_name(call) == function:
        return _argument_for(call.args, position, name)
    keywords = {argument.keyword.value: argument for argument in call.args if argument.keyword}
    target = keywords.get("target") or next(iter(call.args), None)
    if not target or code_of(target.value).rpartition(".")[2] != function or "args" not in keywords:
        return None
    values, position = keywords["args"].value, position - ("target" not in keywords)  # spawn passes the rank first
    if not isinstance(values, cst.Tuple) or position < 0:
        return None
    return [keywords["args"]] if len(values.elements) == 1 else _argument_for(values.elements, position, name)


def _unused_parameters(path: str, trees: dict[str, Tree]) -> Iterator[Edit]:
    tree = trees[path]
    for function in tree.find(cst.FunctionDef):
        owner = tree.parent(tree.parent(function)) if tree.is_inside(function, cst.IndentedBlock) else None
        is_method = isinstance(owner, cst.ClassDef)
        name = (
            owner.name.value
            if isinstance(owner, cst.ClassDef) and function.name.value == "__init__"
            else function.name.value
        )
        read = {variable.value for variable in tree.reads(function.body)}
        for position, parameter in enumerate(function.params.params[is_method:]):
            if parameter.name.value in read:
                continue
            calls = [(other, call) for other, other_tree in trees.items() for call in other_tree.find(cst.Call)]
            passed = [(other, _arguments_passed(call, name, position, parameter.name.value)) for other, call in calls]
            if any(nodes is not None for _, nodes in passed):
                changes = [(other, node, remove) for other, nodes in passed for node in nodes or []]
                yield Edit([(path, parameter, remove), *changes])


def delete_parameters(search: Search) -> None:
    before = None
    while before != search.best:
        before, trees = search.best, trees_of(search.best)
        offer_edits(search, [edit for path in trees for edit in _unused_parameters(path, trees)], together=True)


def _inlined(function: cst.FunctionDef, call: cst.Call, line: cst.SimpleStatementLine) -> list[Any] | None:
    """Return the statements that do what a line with a call does, or None if there is no simple way."""
    body, bindings = statements_in(function.body), []
    for position, parameter in enumerate(function.params.params):
        passed = _argument_for(call.args, position, parameter.name.value)
        value = passed[0].value if passed else parameter.default
        if value is None:
            return None
        if code_of(value) != parameter.name.value:
            bindings.append(
                cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(cst.Name(parameter.name.value))], value)])
            )
    last, is_alone = (
        only_statement(body[-1]),
        getattr(only_statement(line), "value", None) is call and isinstance(line.body[0], cst.Expr),
    )
    if not (isinstance(last, cst.Return) and last.value):
        return [*bindings, *body] if is_alone else None
    is_atom = (
        isinstance(last.value, cst.Name | cst.Call | cst.Attribute) or getattr(line.body[0], "value", None) is call
    )
    caller = line.deep_replace(
        call, last.value if is_atom else last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    )
    if body[-1].trailing_whitespace.comment:  # It is a mark.
        caller = caller.with_changes(trailing_whitespace=body[-1].trailing_whitespace)
    target, _, value = code_of(caller.body[0]).partition(" = ")  # type: ignore[attr-defined]
    is_needless = target == value or (is_alone and isinstance(last.value, cst.Name))
    return [*bindings, *body[:-1], *([] if is_needless else [caller.with_changes(leading_lines=[])])]


def _inlinings(path: str, tree: Tree) -> Iterator[Edit]:
    for function in tree.module.body:
        if not isinstance(function, cst.FunctionDef) or function.decorators or function.name.value == "main":
            continue
        uses = [name for name in tree.reads() if name.value == function.name.value]
        call = tree.parent(uses[0]) if len(uses) == 1 else None
        returns: list[cst.CSTNode] = tree.find(cst.Return | cst.Yield, function)
        body = statements_in(function.body)
        if not isinstance(call, cst.Call) or len(body) > _MAX_INLINED_STATEMENTS or function in tree.ancestors(call):
            continue
        line = next((node for node in tree.ancestors(call) if isinstance(node, cst.BaseStatement)), None)
        if isinstance(line, cst.SimpleStatementLine) and returns in ([], [only_statement(body[-1])]):
            if (statements := _inlined(function, call, line)) is not None:
                yield Edit([(path, function, remove), (path, line, lambda old, new=statements: in_place_of(old, new))])  # type: ignore[misc]


def inline_functions(search: Search) -> None:
    before = None
    while before != search.best:
        before = search.best
        offer_edits(search, [edit for path, tree in trees_of(before).items() for edit in _inlinings(path, tree)])
