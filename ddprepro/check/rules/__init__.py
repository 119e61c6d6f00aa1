"""The rules of `check`. Each module in this package is one rule, and is discovered automatically.

The module's name is the rule's id, and its docstring is the rule's page. Its function `find` looks for the problem, and
its constant RULE has the other fields.
"""

import functools
import importlib
import pkgutil
from dataclasses import replace
from typing import get_args

from ddprepro.catalog.selection import normalize_id
from ddprepro.check.rule import Rule, RuleKind
from ddprepro.errors import UsageError, did_you_mean


@functools.cache
def all_rules() -> list[Rule]:
    """Return every rule, in the order in which a report lists their findings."""
    rules: list[Rule] = []
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{name}")
        rules.append(replace(module.RULE, id=name, explanation=(module.__doc__ or "").strip(), find=module.find))
    return sorted(rules, key=lambda rule: (get_args(RuleKind).index(rule.kind), rule.id))


def find_rule(name: str) -> Rule:
    """Return the rule with this name, or raise a UsageError that suggests what the user may have meant."""
    rules = {rule.id: rule for rule in all_rules()}
    if normalize_id(name) in rules:
        return rules[normalize_id(name)]
    if rules_of_case := [rule.id for rule in rules.values() if normalize_id(name) in rule.cases]:
        raise UsageError(f"{name} is a case, not a rule; give the rule that finds it: {' or '.join(rules_of_case)}")
    hint = did_you_mean(normalize_id(name), rules) or f"; the rules are: {', '.join(rules)}"
    raise UsageError(f"unknown rule '{name}'{hint}")
