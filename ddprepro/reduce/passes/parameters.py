"""Removes unused parameters and unused fields of dataclasses, with the arguments that are passed for them."""

from collections.abc import Iterator

import libcst as cst

from ddprepro.reduce.passes.offer import offer_in_each_file, until_unchanged
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import (
    Edit,
    Tree,
    argument_for,
    called_name,
    code_of,
    only_statement,
    remove,
    statements_in,
    trees_of,
)


def _arguments_passed(call: cst.Call, function: str, position: int, name: str) -> list[cst.CSTNode] | None:
    """Return the nodes that pass a parameter in a call, or None if the call does not call or spawn the function."""
    if called_name(call) == function:
        return list(filter(None, [argument_for(call, position, name)]))
    is_spawn = called_name(call) in ("spawn", "start_processes")  # These pass the rank as the first argument.
    target = argument_for(call, 0, "fn") if is_spawn else argument_for(call, 1, "target")
    passed = argument_for(call, 1 if is_spawn else 3, "args")
    if not (target and passed and isinstance(passed.value, cst.Tuple)) or position < is_spawn:
        return None
    if code_of(target.value).rpartition(".")[2] != function:
        return None
    return [passed] if len(passed.value.elements) == 1 else list(passed.value.elements[position - is_spawn :][:1])


def _unused(tree: Tree, attributes: set[str]) -> Iterator[tuple[cst.CSTNode, str, int, str]]:
    """Yield each unused parameter or field, with the name by which its owner is called, its position and its name."""
    for function in tree.find(cst.FunctionDef):
        owner = tree.class_of(function)
        called_as = owner.name.value if owner and function.name.value == "__init__" else function.name.value
        read = {variable.value for variable in tree.reads(function.body)}
        for position, parameter in enumerate(function.params.params[bool(owner) :]):
            if parameter.name.value not in read:
                yield parameter, called_as, position, parameter.name.value
    for definition in tree.find(cst.ClassDef):
        fields = [
            field for field in map(only_statement, statements_in(definition.body)) if isinstance(field, cst.AnnAssign)
        ]
        for position, field in enumerate(fields):
            if code_of(field.target) not in attributes:
                yield field, definition.name.value, position, code_of(field.target)


@until_unchanged
def delete_parameters(search: Search) -> None:
    trees = trees_of(search.best)
    calls = [(path, call) for path, tree in trees.items() for call in tree.find(cst.Call)]
    attributes = {node.attr.value for tree in trees.values() for node in tree.find(cst.Attribute)}

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for node, called_as, position, name in _unused(tree, attributes):
            passed = [(other, _arguments_passed(call, called_as, position, name)) for other, call in calls]
            if any(arguments is not None for _, arguments in passed):
                removals = [(other, argument, remove) for other, arguments in passed for argument in arguments or []]
                yield Edit([(path, node, remove), *removals])

    offer_in_each_file(search, find, together=True)
