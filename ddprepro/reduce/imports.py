"""Reads the import statements of a file."""

from dataclasses import dataclass

import libcst as cst

from ddprepro.reduce.program import Program
from ddprepro.reduce.syntax import Tree, code_of, trees_of


@dataclass(frozen=True)
class ImportedName:
    """One name of an import statement. For `from a import b as c`, `module` is a, `name` is b and `variable` is c."""

    statement: cst.Import | cst.ImportFrom
    alias: cst.ImportAlias | None  # None for *
    module: str
    name: str | None
    variable: str  # for `import a.b`, this is a.b

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.name}" if self.name and self.alias else self.module


def imported_names(tree: Tree) -> list[ImportedName]:
    names = []
    statements: list[cst.Import | cst.ImportFrom] = tree.find(cst.Import | cst.ImportFrom)
    for statement in statements:
        module = code_of(statement.module) if isinstance(statement, cst.ImportFrom) and statement.module else ""
        if isinstance(statement.names, cst.ImportStar):
            names.append(ImportedName(statement, None, module, "*", "*"))
            continue
        for alias in statement.names:
            name = alias.evaluated_name
            variable = alias.evaluated_alias or name
            names.append(ImportedName(statement, alias, module or name, name if module else None, variable))
    return names


def library_imports(program: Program) -> list[ImportedName]:
    """Return what the program imports from packages that are neither its own nor in the standard library."""
    names = (name for tree in trees_of(program).values() for name in imported_names(tree))
    return [name for name in names if program.is_third_party(name.module)]
