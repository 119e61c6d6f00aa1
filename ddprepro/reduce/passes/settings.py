"""Puts in the values that come from arguments, configuration files and environment variables."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import libcst as cst

from ddprepro.reduce.imports import imported_names
from ddprepro.reduce.observation import Observation, observe
from ddprepro.reduce.passes.offer import offer_in_each_file
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import Change, Edit, Tree, code_of, substitute

_SETTINGS_OF_LIBRARIES = re.compile(r"os\.(environ|getenv|path\.join)\b|sys\.argv\b")
_MAX_LITERAL_CHARACTERS = 80
_SET_BY_LAUNCHER = re.compile(r"(?i)world|rank|master")


def _chain(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return an expression such as a.b["c"].d(), and each shorter one that it starts with."""
    if isinstance(node, cst.Call):
        return [node, *_chain(node.func)]
    return [node, *_chain(node.value)] if isinstance(node, cst.Attribute | cst.Subscript) else [node]


def _is_setting(node: cst.CSTNode, constant: str, tree: Tree, seen: Observation, libraries: set[str]) -> bool:
    """Return False for a constant that is better left as it is, such as x.size(0), math.pi or the world size."""
    code, chain = code_of(node), _chain(node)
    if code_of(chain[-1]) in libraries and not (_SETTINGS_OF_LIBRARIES.match(code) or constant.startswith("{")):
        return False
    is_assigned = isinstance(tree.parent(node), cst.Assign | cst.AnnAssign)
    if isinstance(node, cst.Call) and (
        constant == "None" or not (is_assigned or len(chain) > 2 or code.startswith("getattr("))
    ):
        return False
    is_from_launcher = _SET_BY_LAUNCHER.search(code) and (seen.program.launcher == "torchrun" or "environ" in code)
    return not is_from_launcher and not any(map(seen.is_tensor, chain))


def _as_keywords(settings: Any) -> Change:
    """Return the change that turns `**settings` into one keyword argument for each item."""

    def change(argument: cst.Arg) -> Any:
        keywords = ", ".join(f"{code_of(item.key)[1:-1]}={code_of(item.value)}" for item in settings.elements)
        arguments = cst.ensure_type(cst.parse_expression(f"f({keywords})"), cst.Call).args
        return cst.FlattenSentinel(
            [*arguments[:-1], *(last.with_changes(comma=argument.comma) for last in arguments[-1:])]
        )

    return change


def _lookups(path: str, tree: Tree, seen: Observation) -> Iterator[Edit]:
    """Yield an edit for each outermost expression that looks up a constant, such as args.lr."""
    imported = imported_names(tree)
    libraries = {name.variable.partition(".")[0] for name in imported if not seen.program.is_own_module(name.module)}
    found: set[cst.CSTNode] = set()
    for node in tree.find(cst.Attribute | cst.Subscript | cst.Call | cst.FormattedString):
        constant = seen.constant(node)
        if constant and found.isdisjoint(tree.ancestors(node)) and _is_setting(node, constant, tree, seen, libraries):
            value, parent = cst.parse_expression(constant), tree.parent(node)
            if isinstance(parent, cst.Arg) and parent.star == "**" and isinstance(value, cst.Dict):
                found.add(node)
                yield Edit.of(path, parent, _as_keywords(value))
            elif len(constant) <= _MAX_LITERAL_CHARACTERS:
                found.add(node)
                yield Edit.of(path, node, substitute(tree, node, value))


def _overridden_defaults(path: str, tree: Tree, seen: Observation) -> Iterator[Edit]:
    """Yield edits that assign each top-level variable the value that it has wherever it is read."""
    reads = defaultdict(set)
    for name in filter(seen.has_run, tree.reads()):
        reads[name.value].add(seen.constant(name))
    for assignment in tree.find(cst.Assign):
        target = assignment.targets[0].target
        if isinstance(target, cst.Name) and isinstance(tree.parent(tree.parent(assignment)), cst.Module):
            constants = reads.pop(target.value, set())
            constant = constants.pop() if len(constants) == 1 else None
            is_new = constant != code_of(assignment.value).replace("'", '"')
            if (
                constant
                and len(constant) <= _MAX_LITERAL_CHARACTERS
                and is_new
                and constant != target.value
                and not _SET_BY_LAUNCHER.search(code_of(assignment))
            ):
                yield Edit.of(
                    path, assignment.value, substitute(tree, assignment.value, cst.parse_expression(constant))
                )


def put_in_values(search: Search) -> None:
    seen = observe(search)
    offer_in_each_file(
        search, lambda path, tree: [*_overridden_defaults(path, tree, seen), *_lookups(path, tree, seen)], together=True
    )
