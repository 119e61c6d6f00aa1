"""Inlines functions that are called once, classes that only hold objects, and variables that are read once.

Inlining loses the user's names and layout, so it stops as soon as the program is short.
"""

from collections.abc import Callable, Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.layout import tidy
from ddprepro.reduce.passes.offer import offer_edits, until_unchanged
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import (
    Edit,
    Tree,
    argument_for,
    code_of,
    in_place_of,
    only_statement,
    parse,
    remove,
    statements_in,
    substitute,
    trees_of,
)

_SHORT_ENOUGH_LINES = 25
_MAX_INLINED_STATEMENTS = 12
_SIMPLE_VALUES = cst.Name | cst.BaseNumber | cst.SimpleString | cst.Attribute | cst.UnaryOperation


def _bindings(function: cst.FunctionDef, call: cst.Call, is_method: bool) -> dict[str, cst.BaseExpression] | None:
    """Return the expression that a call passes for each parameter, or None if that is not evident."""
    parameters = function.params
    if isinstance(parameters.star_arg, cst.Param) or parameters.star_kwarg or any(item.star for item in call.args):
        return None
    values = {}
    for position, parameter in enumerate([*parameters.params[is_method:], *parameters.kwonly_params]):
        argument = argument_for(call, position, parameter.name.value)
        if not (value := argument.value if argument else parameter.default):
            return None
        values[parameter.name.value] = value
    return values


def _with_values(statements: list[Any], values: dict[str, cst.BaseExpression]) -> list[Any]:
    """Return the statements with the values in place of the variables."""
    tree = parse("".join(code_of(statement) for statement in statements))
    changes = {name: substitute(tree, name, values[name.value]) for name in tree.reads() if name.value in values}
    return list(parse(tree.edited(dict(changes.items()))).module.body)


def _variable_names(tree: Tree, under: cst.CSTNode) -> list[cst.Name]:
    """Return each use and each assignment of a variable, and no attribute or keyword."""
    names = tree.find(cst.Name, under)
    return [name for name in names if tree.is_read(name) or not isinstance(tree.parent(name), cst.Attribute | cst.Arg)]


def _body_for_call(tree: Tree, function: cst.FunctionDef, call: cst.Call, statements: list[Any]) -> list[Any] | None:
    """Return statements of a function as they would be written at a call. `self` is the receiver, if there is one."""
    owner = tree.class_of(function)
    if (values := _bindings(function, call, bool(owner))) is None:
        return None
    first_lines = []
    if owner and function.params.params and function.name.value != "__init__" and isinstance(call.func, cst.Attribute):
        receiver = call.func.value
        if not isinstance(receiver, _SIMPLE_VALUES):
            first_lines.append(f"{owner.name.value.lower()} = {code_of(receiver)}")
            receiver = cst.Name(owner.name.value.lower())
        values[function.params.params[0].name.value] = receiver
    written = {name.value for name in _variable_names(tree, function.body) if not tree.is_read(name)}
    direct: dict[str, cst.BaseExpression] = {}
    for name, value in values.items():
        if isinstance(value, _SIMPLE_VALUES) and name not in written:
            direct[name] = value
        elif name != code_of(value):
            first_lines.append(f"{name} = {code_of(value)}")
    return [*map(cst.parse_statement, first_lines), *_with_values(statements, direct)]


def _in_place_of_call(tree: Tree, body: list[Any], call: cst.Call, line: cst.SimpleStatementLine) -> list[Any] | None:
    """Return the statements that replace a line with a call, or None if the function's result is needed and missing."""
    last, is_result_unused = only_statement(body[-1]), isinstance(tree.parent(call), cst.Expr)
    if not (isinstance(last, cst.Return) and last.value):
        return body if is_result_unused else None
    caller: Any = line.deep_replace(call, substitute(tree, call, last.value)(call))
    if body[-1].trailing_whitespace.comment:  # It is a mark.
        caller = caller.with_changes(trailing_whitespace=body[-1].trailing_whitespace)
    target, _, value = code_of(caller.body[0]).partition(" = ")
    is_needless = target == value or (is_result_unused and isinstance(last.value, cst.Name))
    return [*body[:-1], *([] if is_needless else [caller.with_changes(leading_lines=[])])]


def _only_call(tree: Tree, function: cst.FunctionDef) -> cst.Call | None:
    """Return the call that is the only use of a function or a method."""
    name = function.name.value
    uses: list[cst.CSTNode] = [node for node in tree.reads() if node.value == name]
    if tree.class_of(function):
        uses = [node for node in tree.find(cst.Attribute) if node.attr.value == name]
    call = tree.parent(uses[0]) if len(uses) == 1 else None
    return (
        call if isinstance(call, cst.Call) and call.func is uses[0] and function not in tree.ancestors(call) else None
    )


def _function_edits(path: str, tree: Tree) -> Iterator[Edit]:
    for function in sorted(tree.find(cst.FunctionDef), key=lambda function: len(tree.statements(function))):
        call, statements = _only_call(tree, function), statements_in(function.body)
        returns_at_end = tree.find(cst.Return | cst.Yield, function) in ([], [only_statement(statements[-1])])
        is_kept = function.decorators or function.name.value == "main" or len(statements) > _MAX_INLINED_STATEMENTS
        line = next(node for node in tree.ancestors(call) if isinstance(node, cst.BaseStatement)) if call else None
        if call and isinstance(line, cst.SimpleStatementLine) and returns_at_end and not is_kept:
            body = _body_for_call(tree, function, call, statements)
            if body and (new := _in_place_of_call(tree, body, call, line)) is not None:
                yield Edit([(path, function, remove), (path, line, _change_to(new))])


def _change_to(statements: list[Any]) -> Callable[[Any], Any]:
    return lambda old: in_place_of(old, statements)


def _only_instance(path: str, tree: Tree, constructor: cst.FunctionDef, call: cst.Call) -> list[Any] | None:
    """Return the changes that turn the attributes of a class's only instance into variables."""
    assignment = tree.parent(call)
    body = _body_for_call(tree, constructor, call, statements_in(constructor.body))
    if not (body and isinstance(assignment, cst.Assign) and only_statement(tree.parent(assignment))):
        return None
    inlined = parse("".join(map(code_of, body)))
    own = [node for node in inlined.find(cst.Attribute) if code_of(node.value) == "self"]
    statements = parse(inlined.edited({node: lambda node: node.attr for node in own})).module.body
    uses = [node for node in tree.find(cst.Attribute) if code_of(node.value) == code_of(assignment.targets[0].target)]
    changes: list[Any] = [(path, node, lambda node: node.attr) for node in uses]
    return [*changes, (path, tree.parent(assignment), _change_to(list(statements)))]


def _class_edits(path: str, tree: Tree) -> Iterator[Edit]:
    """Yield edits for a class whose constructor makes one object, and for one that has nothing but a constructor."""
    for function in tree.find(cst.FunctionDef):
        if not (owner := tree.class_of(function)) or function.name.value != "__init__":
            continue
        uses = [name for name in tree.reads() if name.value == owner.name.value and owner not in tree.ancestors(name)]
        calls = [call for call in map(tree.parent, uses) if isinstance(call, cst.Call)]
        lines = [line for line in statements_in(function.body) if not code_of(line).strip().startswith("super(")]
        bindings = [values for call in calls if (values := _bindings(function, call, is_method=True)) is not None]
        if not uses or len(bindings) != len(uses):
            continue
        is_plain = not owner.bases and len(statements_in(owner.body)) == 1
        if is_plain and len(calls) == 1 and (changes := _only_instance(path, tree, function, calls[0])):
            yield Edit([(path, owner, remove), *changes])
        if len(lines) == 1 and isinstance(only_statement(lines[0]), cst.Assign):
            objects = [_with_values(lines, values)[0].body[0].value for values in bindings]
            replaced = [(path, call, substitute(tree, call, value)) for call, value in zip(calls, objects, strict=True)]
            yield Edit([(path, owner, remove), *replaced])


def _variable_edits(path: str, tree: Tree) -> Iterator[Edit]:
    """Yield edits for variables that are another name for something, and for literals that are read once."""
    for assignment in tree.find(cst.Assign):
        target, scopes = assignment.targets[0].target, tree.ancestors(assignment)
        scope = next(node for node in scopes if isinstance(node, cst.FunctionDef | cst.ClassDef | cst.Module))
        if not (isinstance(target, cst.Name) and isinstance(assignment.value, _SIMPLE_VALUES | cst.BinaryOperation)):
            continue
        names = [name for name in _variable_names(tree, scope) if name.value == target.value]
        reads = list(filter(tree.is_read, names))
        if len(names) == len(reads) + 1 and (len(reads) == 1 or (reads and isinstance(assignment.value, cst.Name))):
            yield Edit(
                [
                    (path, assignment, remove),
                    *((path, name, substitute(tree, name, assignment.value)) for name in reads),
                ]
            )


@until_unchanged
def inline(search: Search) -> None:
    def is_short(_: Edit, best: Program) -> bool:
        return sum(tidy(text).count("\n") for text in best.files.values()) <= _SHORT_ENOUGH_LINES

    for find in (_variable_edits, _function_edits, _class_edits):
        edits = [edit for path, tree in trees_of(search.best).items() for edit in find(path, tree)]
        offer_edits(search, edits, together=find is _variable_edits, is_needless=is_short)
