"""Makes expressions smaller, with fewer arguments, items and operations."""

import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.passes.launch import RANK_COUNT_NAMES
from ddprepro.reduce.passes.offer import offer_in_each_file
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import Change, Edit, Tree, called_name, code_of, remove, replace_with, trees_of

_KEPT_KEYWORDS = (*RANK_COUNT_NAMES, "args", "rank", "backend")  # Without them, the script would fail in a second way.
_CONVERSIONS = ("to", "cuda", "cpu", "float", "detach", "contiguous")


def _has_optional_items(tree: Tree, collection: Any) -> bool:
    """Return False for a shape, for a tuple that is unpacked, and for a tuple in a call, such as spawn's `args`."""
    parent = tree.parent(collection)
    is_shape = all(isinstance(element.value, cst.Integer) for element in collection.elements)
    is_unpacked = isinstance(parent, cst.Assign) and isinstance(parent.targets[0].target, cst.Tuple)
    is_spawned = isinstance(parent, cst.Arg) and isinstance(collection, cst.Tuple)
    is_fixed = not isinstance(collection, cst.Dict) and (is_shape or is_unpacked or is_spawned)
    return len(collection.elements) > 1 and tree.is_read(collection) and not is_fixed


def _removable_parts(tree: Tree) -> Iterator[cst.CSTNode]:
    yield from tree.find(cst.Decorator)
    for call in tree.find(cst.Call):
        takes_layers = called_name(call) == "Sequential" and len(call.args) > 1
        for argument in call.args:
            if argument.keyword.value not in _KEPT_KEYWORDS if argument.keyword else argument.star or takes_layers:
                yield argument
    for collection in tree.find(cst.List | cst.Tuple | cst.Dict):
        if _has_optional_items(tree, collection):
            yield from collection.elements


def _operand(field: str) -> Change:
    def change(operation: Any) -> Any:
        operand = getattr(operation, field)
        is_bare_operation = isinstance(operand, cst.BinaryOperation | cst.BooleanOperation) and not operand.lpar
        return operand.with_changes(lpar=operation.lpar, rpar=operation.rpar) if is_bare_operation else operand

    return change


def _without_own_bases(definition: cst.ClassDef) -> cst.ClassDef:
    return definition.with_changes(bases=[], lpar=cst.MaybeSentinel.DEFAULT, rpar=cst.MaybeSentinel.DEFAULT)


def _call_simplifications(path: str, tree: Tree, call: cst.Call) -> Iterator[Edit]:
    """Yield edits that turn x.f() or f(x) into x."""
    receiver = call.func.value if isinstance(call.func, cst.Attribute) else None
    if isinstance(receiver, cst.Call) or (receiver and called_name(call) in _CONVERSIONS):
        yield Edit.of(path, call, lambda node: node.func.value)
    first = call.args[0].value if call.args and not (call.args[0].keyword or call.args[0].star) else None
    is_nested = isinstance(tree.parent(call), cst.Arg | cst.Return)
    if isinstance(first, cst.Call) or (isinstance(first, cst.Name) and is_nested):
        yield Edit.of(path, call, lambda node: node.args[0].value if node.args else node)
    elif isinstance(first, cst.List) and len(first.elements) == 1:
        yield Edit.of(path, call, lambda node: node.args[0].value.elements[0].value)


def _simplifications(path: str, tree: Tree) -> Iterator[Edit]:
    """Yield edits that replace an operation with one of its operands, or a comprehension with one item."""
    for operation in tree.find(cst.BinaryOperation | cst.BooleanOperation | cst.IfExp):
        fields = ("body", "orelse") if isinstance(operation, cst.IfExp) else ("left", "right")
        if product := re.fullmatch(r"\(?(\d{1,6}) ?\* ?(\d{1,6})\)?", code_of(operation)):
            yield Edit.of(path, operation, replace_with(str(int(product[1]) * int(product[2]))))
        yield from (Edit.of(path, operation, _operand(field)) for field in fields)
    for call in tree.find(cst.Call):
        if not isinstance(tree.parent(call), cst.Expr):
            yield from _call_simplifications(path, tree, call)
    for comprehension in tree.find(cst.ListComp | cst.GeneratorExp):
        yield Edit.of(path, comprehension, lambda node: cst.List([cst.Element(node.elt)]))
    classes = tree.find(cst.ClassDef)
    for definition in classes:
        if any(code_of(base.value) == other.name.value for base in definition.bases for other in classes):
            yield Edit.of(path, definition, _without_own_bases)


def simplify_expressions(search: Search) -> None:
    offer_in_each_file(search, lambda path, tree: (Edit.of(path, node, remove) for node in _removable_parts(tree)))
    offer_in_each_file(search, _simplifications)


def _without_annotation(parameter: cst.Param) -> cst.Param:
    no_space = cst.SimpleWhitespace("")
    equal = cst.AssignEqual(no_space, no_space) if parameter.default else cst.MaybeSentinel.DEFAULT
    return parameter.with_changes(annotation=None, equal=equal)


def delete_annotations(search: Search) -> None:
    """Delete the type annotations of functions, which often keep an import or a class in use."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        yield from (Edit.of(path, node, _without_annotation) for node in tree.find(cst.Param) if node.annotation)
        yield from (Edit.of(path, node.returns, remove) for node in tree.find(cst.FunctionDef) if node.returns)

    offer_in_each_file(search, find, together=True)


def drop_unused_targets(search: Search) -> None:
    """Turn `x = f()` into `f()` where nothing reads x."""
    read = {name.value for tree in trees_of(search.best).values() for name in tree.reads()}

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for assignment in tree.find(cst.Assign):
            names = [name.value for target in assignment.targets for name in tree.find(cst.Name, target)]
            if isinstance(assignment.value, cst.Call) and read.isdisjoint(names):
                yield Edit.of(path, assignment, lambda node: cst.Expr(node.value))

    offer_in_each_file(search, find, together=True)
