"""Parsed source files, and edits of them. LibCST keeps the layout of everything that is not edited."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeVar, overload

import libcst as cst

from ddprepro.reduce.program import Program

Node = TypeVar("Node", bound=cst.CSTNode)
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
Definition = cst.FunctionDef | cst.ClassDef
# A change gets a node in which the other changes have been made, and returns what replaces it.
Change = Callable[[Any], Any]
_LIST_FIELDS: dict[type, str] = {  # the comma-separated items of each kind of node
    cst.Call: "args",
    cst.List: "elements",
    cst.Tuple: "elements",
    cst.Set: "elements",
    cst.Dict: "elements",
    cst.Parameters: "params",
    cst.Import: "names",
    cst.ImportFrom: "names",
}
_ATOMS = cst.Name | cst.Attribute | cst.Call | cst.Subscript | cst.BaseNumber | cst.BaseString | cst.BaseList | cst.Dict
INVALID_EDIT = (cst.CSTValidationError, cst.ParserSyntaxError)  # LibCST raises these if an edit gives no valid code.
_EMPTY_MODULE = cst.Module([])


def code_of(node: cst.CSTNode) -> str:
    return _EMPTY_MODULE.code_for_node(node)


def remove(_: cst.CSTNode) -> cst.RemovalSentinel:
    return cst.RemoveFromParent()


def replace_with(code: str) -> Change:
    """Return the change that replaces an expression with the given source code."""
    return lambda _: cst.parse_expression(code)


def statements_in(block: cst.BaseSuite) -> list[Any]:
    """Return the statements of a block, even of one that is written on the line of its header."""
    if isinstance(block, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(block.body, trailing_whitespace=block.trailing_whitespace)]
    return list(block.body)


def in_place_of(statement: Any, replacement: list[Any]) -> Any:
    """Return what a change gives to replace a statement with several. They take over its blank lines."""
    if not replacement:
        return cst.RemoveFromParent()
    return cst.FlattenSentinel([replacement[0].with_changes(leading_lines=statement.leading_lines), *replacement[1:]])


def argument_for(call: cst.Call, position: int, name: str) -> cst.Arg | None:
    """Return the argument that a call passes for a parameter, by its keyword or by its position."""
    by_keyword = [argument for argument in call.args if argument.keyword and argument.keyword.value == name]
    by_position = [argument for argument in call.args[position : position + 1] if not argument.keyword]
    return next(iter(by_keyword + by_position), None)


def only_statement(node: cst.CSTNode) -> cst.BaseSmallStatement | None:
    """Return the statement of a line that has exactly one."""
    return node.body[0] if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1 else None


def called_name(call: cst.Call) -> str:
    """Return the last name before the parentheses of a call, or "" if there is none."""
    name = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return name.value if isinstance(name, cst.Name) else ""


def is_main_guard(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.If) and "__name__" in code_of(node.test)


class _Indexer(cst.CSTVisitor):
    """Finds the parent of each node, and the nodes that are under it."""

    def __init__(self) -> None:
        self.nodes: list[cst.CSTNode] = []
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.spans: dict[cst.CSTNode, slice] = {}
        self._stack: list[tuple[cst.CSTNode, int]] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if self._stack:
            self.parents[node] = self._stack[-1][0]
        self._stack.append((node, len(self.nodes)))
        self.nodes.append(node)
        return True

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self.spans[original_node] = slice(self._stack.pop()[1], len(self.nodes))


class _Editor(cst.CSTTransformer):
    """Makes changes, and visits only the parts of the tree that have any."""

    def __init__(self, changes: dict[cst.CSTNode, Change], ancestors: set[cst.CSTNode]) -> None:
        self._changes, self._ancestors = changes, ancestors

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._ancestors

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node in self._ancestors and (field := _LIST_FIELDS.get(type(original_node))):
            updated_node = self._end_list_as_before(getattr(original_node, field), updated_node, field)
        return self._changes[original_node](updated_node) if original_node in self._changes else updated_node

    @staticmethod
    def _end_list_as_before(old_items: Any, node: Any, field: str) -> Any:
        """If the last item was removed, give the new last item its comma and the space after it."""
        items = getattr(node, field)
        if not (isinstance(items, Sequence) and 0 < len(items) < len(old_items)):
            return node
        names = ("comma", "whitespace_after_arg", "whitespace_after_param")
        ending = {name: getattr(old_items[-1], name) for name in names if hasattr(old_items[-1], name)}
        return node.with_changes(**{field: [*items[:-1], items[-1].with_changes(**ending)]})


class Tree:
    """One parsed file."""

    def __init__(self, text: str) -> None:
        self.module = cst.parse_module(text)
        self._index = _Indexer()
        self.module.visit(self._index)

    @overload
    def find(self, kind: type[Node], under: cst.CSTNode | None = None) -> list[Node]: ...

    @overload
    def find(self, kind: UnionType, under: cst.CSTNode | None = None) -> list[Any]: ...

    def find(self, kind: Any, under: cst.CSTNode | None = None) -> list[Any]:
        """Return the nodes of a kind in the order of the source. `under` limits them to a node and what it holds."""
        return [node for node in self._index.nodes[self._index.spans[under or self.module]] if isinstance(node, kind)]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._index.parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the nodes that hold a node, the innermost first."""
        while node in self._index.parents:
            node = self._index.parents[node]
            yield node

    def is_inside(self, node: cst.CSTNode, kind: Any) -> bool:
        return any(isinstance(ancestor, kind) for ancestor in self.ancestors(node))

    def class_of(self, function: cst.FunctionDef) -> cst.ClassDef | None:
        """Return the class of which a function is a method."""
        owner = next((node for node in self.ancestors(function) if isinstance(node, Definition)), None)
        return owner if isinstance(owner, cst.ClassDef) else None

    def statements(self, under: cst.CSTNode | None = None) -> list[Statement]:
        """Return the statements that are in a block or in the module. An `elif` is a part of its `if`."""
        nodes: list[Statement] = self.find(Statement, under)
        return [node for node in nodes if isinstance(self.parent(node), cst.IndentedBlock | cst.Module)]

    def is_read(self, node: cst.CSTNode) -> bool:
        """Return True if an expression is evaluated, and is not a target, a keyword or the name of something."""
        parent = self.parent(node)
        if isinstance(parent, cst.Element | cst.StarredElement | cst.Tuple | cst.List):
            return self.is_read(parent)
        if isinstance(parent, cst.AsName | cst.Del | cst.NameItem):
            return False
        is_label = any(getattr(parent, field, None) is node for field in ("target", "attr", "keyword", "name"))
        return not is_label and not self.is_inside(node, cst.Import | cst.ImportFrom)

    def reads(self, under: cst.CSTNode | None = None) -> list[cst.Name]:
        """Return each use of a variable."""
        return [name for name in self.find(cst.Name, under) if self.is_read(name)]

    def edited(self, changes: dict[cst.CSTNode, Change]) -> str:
        """Return the source with the changes."""
        ancestors = {ancestor for node in changes for ancestor in self.ancestors(node)}
        return self.module.visit(_Editor(changes, ancestors)).code


parse = functools.lru_cache(512)(Tree)


def substitute(tree: Tree, old: cst.CSTNode, value: cst.BaseExpression) -> Change:
    """Return the change that puts a value in the place of an expression, in parentheses if it needs them there."""
    parent = tree.parent(old)
    is_whole = isinstance(parent, cst.BaseSmallStatement) or (
        isinstance(parent, cst.Arg | cst.Element) and not isinstance(value, cst.Tuple)
    )
    is_atom = isinstance(value, _ATOMS) and not (isinstance(value, cst.Integer) and isinstance(parent, cst.Attribute))
    is_bare = is_whole or is_atom or value.lpar
    return lambda _: value if is_bare else value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def trees_of(program: Program) -> dict[str, Tree]:
    return {path: parse(text) for path, text in program.files.items()}


@dataclass(frozen=True, eq=False)
class Edit:
    """Changes that are kept or rejected together. Each has the path of its file, and a node of that file's tree."""

    changes: list[tuple[str, cst.CSTNode, Change]]

    @classmethod
    def of(cls, path: str, node: cst.CSTNode, change: Change) -> "Edit":
        return cls([(path, node, change)])


def apply_edits(program: Program, trees: dict[str, Tree], edits: Iterable[Edit]) -> Program:
    """Return the program with the edits. Of two edits that change the same node, only the first is made."""
    by_file: dict[str, dict[cst.CSTNode, Change]] = {}
    for edit in edits:
        if not any(node in by_file.get(path, ()) for path, node, _ in edit.changes):
            for path, node, change in edit.changes:
                by_file.setdefault(path, {})[node] = change
    return program.with_files({path: trees[path].edited(changes) for path, changes in by_file.items()})
