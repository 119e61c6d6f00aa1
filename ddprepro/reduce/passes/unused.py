"""Deletes the imports, definitions and variables that nothing uses, and the files that nothing imports."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import libcst as cst

from ddprepro.reduce.imports import imported_names
from ddprepro.reduce.passes.offer import offer_in_each_file, until_unchanged
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Choices, Search
from ddprepro.reduce.syntax import Edit, Tree, code_of, only_statement, remove, statements_in, trees_of


def _unused_imports(path: str, tree: Tree) -> Iterator[Edit]:
    """`import a.b` is also needed if a is used and no other statement imports it."""
    used = {name.value for name in tree.reads()} | {
        code_of(node) for node in tree.find(cst.Attribute) if tree.is_read(node)
    }
    names = imported_names(tree)
    bound = {name.variable.partition(".")[0] for name in names if name.variable in used}
    unused: dict[cst.Import | cst.ImportFrom, list[cst.CSTNode]] = {}
    seen = set()
    for name in names:
        root = name.variable.partition(".")[0]
        is_repeated = (name.full_name, name.variable) in seen
        if isinstance(tree.parent(tree.parent(name.statement)), cst.Module):
            seen.add((name.full_name, name.variable))
        if is_repeated or not (name.variable in used or (root in used and root not in bound)):
            unused.setdefault(name.statement, []).append(name.alias or name.statement)
    for statement, aliases in unused.items():
        is_all = isinstance(statement.names, cst.ImportStar) or len(aliases) == len(statement.names)
        if not isinstance(statement.names, cst.ImportStar):
            yield Edit([(path, node, remove) for node in ([statement] if is_all else aliases)])


def _assigned_name(statement: cst.CSTNode) -> str | None:
    """Return the variable or attribute that a statement assigns, if it does nothing else."""
    small = only_statement(statement)
    targets = [target.target for target in small.targets] if isinstance(small, cst.Assign) else []
    targets += [small.target] if isinstance(small, cst.AnnAssign) else []
    name = targets[0] if len(targets) == 1 else None
    if isinstance(name, cst.Attribute) and code_of(name.value) == "self":
        name = name.attr
    return name.value if isinstance(name, cst.Name) else None


def _has_no_effect(statement: cst.CSTNode) -> bool:
    """Return True for a docstring, and for a function whose body is empty."""
    if isinstance(statement, cst.FunctionDef):
        return all(isinstance(only_statement(inner), cst.Pass) for inner in statements_in(statement.body))
    small = only_statement(statement)
    return isinstance(small, cst.Expr) and isinstance(small.value, cst.BaseString | cst.Name)


def _count_uses(program: Program) -> Counter[str]:
    """Count how often each name is read, imported, passed as a keyword, or written as a whole string."""
    uses = Counter(re.findall(r"\w+", "\n".join(program.cells or [])))
    for tree in trees_of(program).values():
        uses.update(name.value for name in tree.reads())
        uses.update(node.attr.value for node in tree.find(cst.Attribute) if tree.is_read(node))
        uses.update(name.name for name in imported_names(tree) if name.name)
        uses.update(string.raw_value.rpartition(".")[2] for string in tree.find(cst.SimpleString))
    return uses


def _unused_statements(path: str, tree: Tree, uses: Counter[str]) -> Iterator[Edit]:
    keywords = {argument.keyword.value for argument in tree.find(cst.Arg) if argument.keyword}
    for statement in tree.statements():
        owner = next(
            (node for node in tree.ancestors(statement) if isinstance(node, cst.FunctionDef | cst.ClassDef)), None
        )
        if isinstance(statement, cst.FunctionDef | cst.ClassDef):
            # A library may call a method, or a function that a decorator has registered.
            is_hidden = isinstance(owner, cst.ClassDef) or statement.decorators
            is_unused = not uses[statement.name.value] and (not is_hidden or _has_no_effect(statement))
        elif name := _assigned_name(statement):
            is_field = isinstance(owner, cst.ClassDef) and name in keywords
            is_unused = not (uses[name] or is_field or tree.find(cst.Call, statement))
        else:
            is_unused = _has_no_effect(statement)
        if is_unused:
            yield Edit.of(path, statement, remove)


@until_unchanged
def delete_unused(search: Search) -> None:
    uses = _count_uses(search.best)
    offer_in_each_file(
        search, lambda path, tree: [*_unused_imports(path, tree), *_unused_statements(path, tree, uses)], together=True
    )


def delete_files(search: Search) -> None:
    """Delete the modules that no import statement names."""
    program = search.best
    imported = [f"{name.full_name}." for tree in trees_of(program).values() for name in imported_names(tree)]
    paths = [
        path
        for module, path in program.module_paths.items()
        if not any(name.startswith(f"{module}.") for name in imported)
    ]

    def without(deleted: list[str]) -> Program:
        return replace(program, files={path: text for path, text in program.files.items() if path not in deleted})

    search.choose(Choices(paths, without, together=True))
