"""Makes expressions smaller: fewer arguments and items, fewer operations, and smaller numbers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.passes.launch import RANK_COUNT_NAMES
from ddprepro.reduce.passes.offer import offer_edits, offer_in_each_file
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import Edit, Tree, called_name, code_of, remove, replace_with, trees_of

_SMALL_SIZES = (2, 8, 32)
_NOT_A_SIZE = re.compile(r"(?i)port\b|timeout|timedelta|seed|sleep")


def _is_argument_of_spawn(tree: Tree, collection: cst.CSTNode) -> bool:
    """Return True for the tuple in `args=(...)`. Its items must stay as many as the parameters of a function."""
    parent = tree.parent(collection)
    return isinstance(parent, cst.Arg) and parent.keyword is not None and parent.keyword.value == "args"


def _removable_parts(tree: Tree) -> Iterator[cst.CSTNode]:
    yield from tree.find(cst.Decorator)
    for call in tree.find(cst.Call):
        for index, argument in enumerate(call.args):
            if argument.keyword:
                if argument.keyword.value not in (*RANK_COUNT_NAMES, "args", "rank", "backend"):
                    yield argument
            elif len(call.args) > 1 and (argument.star or called_name(call) == "Sequential") and index >= 0:
                yield argument
    collections: list[Any] = tree.find(cst.List | cst.Tuple | cst.Dict)
    for collection in collections:
        is_shape = all(isinstance(element.value, cst.Integer) for element in collection.elements)
        is_unpacked = any(
            isinstance(target.target, cst.Tuple) for target in getattr(tree.parent(collection), "targets", [])
        )
        is_fixed = (
            (is_shape and not isinstance(collection, cst.Dict))
            or is_unpacked
            or _is_argument_of_spawn(tree, collection)
        )
        if len(collection.elements) > 1 and tree.is_read(collection) and not is_fixed:
            yield from collection.elements


def _take(field: str) -> Any:
    return lambda node: getattr(node, field).with_changes(
        lpar=node.lpar or getattr(node, field).lpar, rpar=node.rpar or getattr(node, field).rpar
    )


def _simplifications(path: str, tree: Tree) -> Iterator[Edit]:
    """Yield edits that replace an operation with one of its operands."""
    operations: list[cst.CSTNode] = tree.find(cst.BinaryOperation | cst.BooleanOperation | cst.IfExp)
    for operation in operations:
        fields = ("body", "orelse") if isinstance(operation, cst.IfExp) else ("left", "right")
        yield from (Edit.of(path, operation, _take(field)) for field in fields)
    for call in tree.find(cst.Call):
        if isinstance(tree.parent(call), cst.Expr):
            continue
        first = call.args[0] if call.args and not (call.args[0].keyword or call.args[0].star) else None
        is_method = isinstance(call.func, cst.Attribute) and not isinstance(call.func.value, cst.Attribute)
        if is_method and (
            called_name(call) in ("to", "cuda", "float", "detach") or isinstance(call.func.value, cst.Call)
        ):  # type: ignore[attr-defined]
            yield Edit.of(path, call, lambda node: node.func.value if isinstance(node.func, cst.Attribute) else node)
        is_nested = isinstance(tree.parent(call), cst.Arg | cst.Return)
        if first and (isinstance(first.value, cst.Call) or (isinstance(first.value, cst.Name) and is_nested)):
            yield Edit.of(path, call, lambda node: node.args[0].value if node.args else node)


def simplify_expressions(search: Search) -> None:
    offer_in_each_file(search, lambda path, tree: (Edit.of(path, node, remove) for node in _removable_parts(tree)))
    offer_in_each_file(search, _simplifications)


def delete_annotations(search: Search) -> None:
    """Delete the type annotations of functions, which often keep an import or a class in use."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        for parameter in tree.find(cst.Param):
            if parameter.annotation:
                yield Edit.of(
                    path,
                    parameter,
                    lambda node: (
                        node.with_changes(annotation=None, equal=cst.MaybeSentinel.DEFAULT)
                        if not node.default
                        else node.with_changes(
                            annotation=None, equal=cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
                        )
                    ),
                )
        yield from (
            Edit.of(path, function.returns, remove) for function in tree.find(cst.FunctionDef) if function.returns
        )

    offer_in_each_file(search, find, together=True)


def drop_unused_targets(search: Search) -> None:
    """Turn `x = f()` into `f()` where nothing reads x."""

    def find(path: str, tree: Tree) -> Iterator[Edit]:
        read = {name.value for other in trees_of(search.best).values() for name in other.reads()}
        for assignment in tree.find(cst.Assign):
            names = [name.value for target in assignment.targets for name in tree.find(cst.Name, target)]
            if isinstance(assignment.value, cst.Call) and read.isdisjoint(names):
                yield Edit.of(path, assignment, lambda node: cst.Expr(node.value))

    offer_in_each_file(search, find, together=True)


def shrink_sizes(search: Search) -> None:
    """Replace large whole numbers with small ones. Equal numbers change together, since they are often one size."""
    places = defaultdict(list)
    for path, tree in trees_of(search.best).items():
        for number in tree.find(cst.Integer):
            holder = next(
                node
                for node in tree.ancestors(number)
                if isinstance(node, cst.Call | cst.Param | cst.BaseSmallStatement | cst.BaseCompoundStatement)
            )
            header = "" if isinstance(holder, cst.BaseCompoundStatement) else code_of(holder)
            if not _NOT_A_SIZE.search(header):
                places[number.evaluated_value].append((path, number))
    edits = [
        Edit([(path, number, replace_with(str(size))) for path, number in places[value]])
        for size in _SMALL_SIZES
        for value in sorted(places, reverse=True)
        if value > 4 * size
    ]
    offer_edits(search, edits)
