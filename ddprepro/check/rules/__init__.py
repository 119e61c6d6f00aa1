"""The rules. Each module here holds one, as RULE, and is found by being here."""

import functools
import importlib
import pkgutil
from typing import get_args

from ddprepro.catalog.selection import as_id
from ddprepro.check.rule import Kind, Rule
from ddprepro.errors import UsageError, suggestion


@functools.cache
def all_rules() -> list[Rule]:
    rules = [importlib.import_module(f"{__name__}.{module.name}").RULE for module in pkgutil.iter_modules(__path__)]
    return sorted(rules, key=lambda rule: (get_args(Kind).index(rule.kind), rule.id))


def find_rule(name: str) -> Rule:
    rules = {rule.id: rule for rule in all_rules()}
    if as_id(name) in rules:
        return rules[as_id(name)]
    if owners := [rule.id for rule in rules.values() if as_id(name) in rule.cases]:
        raise UsageError(f"{name} is a case; the rule that finds it is {' or '.join(owners)}")
    raise UsageError(f"unknown rule '{name}'" + (suggestion(as_id(name), rules) or f"; rules: {', '.join(rules)}"))
