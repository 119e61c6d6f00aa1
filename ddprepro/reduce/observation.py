"""Learns which statements of the program run, and what its expressions give, from a trial of an instrumented copy."""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import libcst as cst

from ddprepro.probe.reduction import values
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import Change, Tree, code_of, statements_in, trees_of

_LOGGER = '__import__("ddprepro_probe.reduction.values").reduction.values'
_LOG_VALUE = cst.parse_expression(f"{_LOGGER}.value")
_EXPRESSIONS = cst.Name | cst.Attribute | cst.Subscript | cst.Call | cst.FormattedString
_NEVER_WRAPPED_IN = cst.Annotation | cst.Decorator | cst.MatchPattern | cst.FormattedString | cst.ConcatenatedString
_SLOWDOWN = 3


@dataclass(frozen=True)
class Observation:
    """What one run of a program did. The value of a `for` statement is that of its target."""

    program: Program
    trees: dict[str, Tree]
    facts: dict[cst.CSTNode, list[tuple[str, str]]] = field(default_factory=dict)  # the kind and the code of each

    def has_run(self, statement: cst.CSTNode) -> bool:
        return statement in self.facts

    def _values(self, node: cst.CSTNode) -> list[tuple[str, str]]:
        return sorted({fact for fact in self.facts.get(node, []) if fact[0] != values.RAN})

    def constant(self, node: cst.CSTNode) -> str | None:
        """Return the code of a literal, if the expression gave that value every time and in every process."""
        seen = self._values(node)
        return seen[0][1] if len(seen) == 1 and seen[0][0] == values.LITERAL else None

    def generated(self, node: cst.CSTNode, with_activations: bool = False) -> str | None:
        """Return the code that generates data of the same shapes as the expression gave, if it gave data."""
        seen = self._values(node)
        kinds = (values.DATA, values.ACTIVATION) if with_activations else (values.DATA,)
        return seen[-1][1] if seen and all(kind in kinds for kind, _ in seen) else None

    def is_tensor(self, node: cst.CSTNode) -> bool:
        return any(kind in (values.DATA, values.ACTIVATION, values.TENSOR) for kind, _ in self._values(node))


def _is_wrapped(tree: Tree, node: cst.CSTNode) -> bool:
    parent = tree.parent(node)
    is_callee = isinstance(parent, cst.Call) and parent.func is node and isinstance(node, cst.Name | cst.Attribute)
    return tree.is_read(node) and not is_callee and not tree.is_inside(node, _NEVER_WRAPPED_IN)


def _instrumented(tree: Tree, numbered: list[cst.CSTNode]) -> str:
    """Return a file's source with calls of the logger. Each node that is logged is appended to `numbered`."""

    def log_statement(node: cst.CSTNode) -> Change:
        numbered.append(node)
        number = len(numbered) - 1

        def change(updated: Any) -> Any:
            if isinstance(node, cst.For) and not tree.find(cst.StarredElement, node.target):
                target = cst.parse_statement(f"{_LOGGER}.value({number}, ({code_of(node.target)}))")
                updated = updated.with_changes(body=cst.IndentedBlock([target, *statements_in(updated.body)]))
            logged = cst.parse_statement(f"{_LOGGER}.ran({number})").with_changes(leading_lines=updated.leading_lines)
            return cst.FlattenSentinel([logged, updated.with_changes(leading_lines=[])])

        return change

    def log_value(node: cst.CSTNode) -> Change:
        numbered.append(node)
        number = cst.Arg(cst.Integer(str(len(numbered) - 1)))
        return lambda updated: cst.Call(_LOG_VALUE, [number, cst.Arg(updated)], updated.lpar, updated.rpar)

    future = [node for node in tree.find(cst.ImportFrom) if node.module and code_of(node.module) == "__future__"]
    statements = tree.statements()  # Nothing may be put before an import from __future__.
    first = statements.index(tree.parent(future[-1])) + 1 if future else 0  # type: ignore[arg-type]
    expressions: list[cst.CSTNode] = tree.find(_EXPRESSIONS)
    changes = {node: log_value(node) for node in expressions if _is_wrapped(tree, node)}
    return tree.edited(changes | {node: log_statement(node) for node in statements[first:]})


def observe(search: Search) -> Observation:
    """Run an instrumented copy of the best program. Whatever is concluded from it must still pass a trial."""
    program, numbered = search.best, list[cst.CSTNode]()
    trees = trees_of(program)
    copy = program.with_files({path: _instrumented(tree, numbered) for path, tree in trees.items()})
    copy = replace(copy, env=copy.env | {"TORCHDYNAMO_DISABLE": "1"})
    (trial,) = search.run([copy], _SLOWDOWN * search.time_limit)
    facts = defaultdict(list)
    for line in trial.value_log.splitlines():
        with contextlib.suppress(ValueError):  # A process may have been killed while it wrote.
            number, kind, code = json.loads(line)
            facts[numbered[number]].append((kind, code))
            if kind == values.LITERAL and code.startswith('"'):
                search.scrubber.learn(code_of(numbered[number]), code[1:-1])
    for node, found in facts.items():
        facts[node] = [
            (values.OTHER, "") if kind == values.LITERAL and search.scrubber.may_be_secret(code) else (kind, code)
            for kind, code in found
        ]
    return Observation(program, trees, dict(facts))
