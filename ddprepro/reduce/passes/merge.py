"""Merges the user's modules into the script."""

import sys
from dataclasses import replace
from typing import Any

import libcst as cst

from ddprepro.reduce.imports import ImportedName, imported_names
from ddprepro.reduce.program import SCRIPT, Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import (
    Change,
    Tree,
    code_of,
    is_main_guard,
    only_statement,
    parse,
    remove,
    replace_with,
    trees_of,
)


def _import_order(program: Program, trees: dict[str, Tree]) -> list[str]:
    """Return the paths of the files, each after those that it imports."""
    order: list[str] = []
    started = set()

    def visit(path: str) -> None:
        if path not in started:
            started.add(path)
            for name in imported_names(trees[path]):
                for module, module_path in program.module_paths.items():
                    if f"{name.full_name}.".startswith(f"{module}."):
                        visit(module_path)
            order.append(path)

    visit(SCRIPT)
    return order


def _defined_names(tree: Tree) -> set[str]:
    """Return the names of a file's top-level functions, classes and variables."""
    names = {node.name.value for node in tree.module.body if isinstance(node, cst.FunctionDef | cst.ClassDef)}
    assignments: list[cst.AssignTarget | cst.AnnAssign] = tree.find(cst.AssignTarget | cst.AnnAssign)
    top_level = (node.target for node in assignments if not tree.is_inside(node, cst.FunctionDef | cst.ClassDef))
    return names | {target.value for target in top_level if isinstance(target, cst.Name)}


class _Merger:
    """Rewrites each file so that it can be a part of one script."""

    def __init__(self, program: Program) -> None:
        self.program, self.trees = program, trees_of(program)
        self.order = _import_order(program, self.trees)
        self._new_names: dict[tuple[str, str], str] = {}  # by a file's path and a name that it defines
        taken: set[str] = set()
        for path in reversed(self.order):  # The script keeps its names. A module's name that is taken gets a prefix.
            prefix = path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
            for name in _defined_names(self.trees[path]):
                self._new_names[path, name] = f"{prefix}_{name}" if name in taken else name
                taken.add(self._new_names[path, name])

    def _own_imports(self, path: str) -> list[ImportedName]:
        return [name for name in imported_names(self.trees[path]) if self.program.is_own_module(name.module)]

    def _resolve(self, dotted: str, depth: int = 0) -> str | None:
        """Return the name in the merged script of something like `models.Net`, or None if that is a module."""
        module, _, name = dotted.rpartition(".")
        path = self.program.module_paths.get(module)
        if path is None or (self.program.is_own_module(dotted) and (path, name) not in self._new_names):
            return None
        source = next((imported for imported in self._own_imports(path) if imported.variable == name), None)
        if source and depth < len(self.trees):
            return self._resolve(source.full_name, depth + 1)
        return self._new_names.get((path, name), name)

    def rewritten(self, path: str) -> str:
        tree, own_imports = self.trees[path], self._own_imports(path)
        full_names = {name.variable: name.full_name for name in own_imports}
        full_names |= {root: root for name in own_imports if (root := name.variable.partition(".")[0]) != name.variable}
        changes: dict[cst.CSTNode, Change] = {name.statement: remove for name in own_imports}
        changes |= {node: remove for node in tree.module.body if path != SCRIPT and is_main_guard(node)}
        for variable in tree.find(cst.Name):
            parent = tree.parent(variable)
            is_label = any(getattr(parent, field, None) is variable for field in ("attr", "keyword"))
            is_method = isinstance(parent, cst.FunctionDef) and tree.is_inside(parent, cst.ClassDef)
            if is_label or is_method or tree.is_inside(variable, cst.Import | cst.ImportFrom):
                continue
            if (new_name := self._new_names.get((path, variable.value), variable.value)) != variable.value:
                changes[variable] = replace_with(new_name)
            elif variable.value in full_names and tree.is_read(variable):
                node: Any = variable
                dotted = full_names[variable.value]
                while not self._resolve(dotted) and isinstance(outer := tree.parent(node), cst.Attribute):
                    node, dotted = outer, f"{dotted}.{outer.attr.value}"
                if resolved := self._resolve(dotted):
                    changes[node] = replace_with(resolved)
        return tree.edited(changes)


def _import_group(line: cst.CSTNode) -> int:
    name = code_of(line).split()[1].partition(".")[0]
    return 0 if name == "__future__" else 1 if name in sys.stdlib_module_names else 2


def merged(program: Program) -> Program:
    """Return the program as one script, which has the imports of all files at its top."""
    merger = _Merger(program)
    imports: dict[str, cst.CSTNode] = {}
    parts = []
    for path in merger.order:
        tree = parse(merger.rewritten(path))
        lines = [line for line in tree.module.body if isinstance(only_statement(line), cst.Import | cst.ImportFrom)]
        imports |= {code_of(only_statement(line) or line): line.with_changes(leading_lines=[]) for line in lines}
        parts.append(tree.edited(dict.fromkeys(lines, remove)).strip("\n"))
    groups = [
        sorted(
            (code_of(line) for line in imports.values() if _import_group(line) == group),
            key=lambda code: (code[0] == "f", code),
        )
        for group in range(3)
    ]
    text = "\n\n".join(filter(None, ["".join(group).strip("\n") for group in groups] + parts))
    return replace(program, files={SCRIPT: f"{text}\n"})


def merge_modules(search: Search) -> None:
    if len(search.best.files) > 1:
        search.try_candidate(merged(search.best))
