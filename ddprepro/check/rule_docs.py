"""Builds the documentation page of a rule, for `ddprepro explain` and docs/rules.md."""

from collections.abc import Iterable
from pathlib import Path

from ddprepro.catalog.selection import CatalogItem, UnknownIdError, find_catalog_item, normalize_id
from ddprepro.check.rule import Rule
from ddprepro.check.rules import all_rules


def find_item_or_rule(name: str, cases_dir: Path | None) -> CatalogItem | Rule:
    """Return the case, known error or rule with this name. A user's case comes before a rule of the same name."""
    rules = {rule.id: rule for rule in all_rules()}
    try:
        return find_catalog_item(name, cases_dir, other_ids=list(rules))
    except UnknownIdError:
        if normalize_id(name) in rules:
            return rules[normalize_id(name)]
        raise


def _as_code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def rule_page(rule: Rule) -> str:
    """Return the page of a rule as Markdown, without a heading."""
    details = {
        "Fix": rule.fix,
        "Needs": rule.needs.description,
        "Cases that show this problem": _as_code_list(rule.cases),
        "Replaces the findings of": _as_code_list(rule.supersedes),
        "Is replaced by a finding of": _as_code_list(other.id for other in all_rules() if rule.id in other.supersedes),
    }
    note = " This rule gives advice, which does not change the exit status." if rule.kind == "advice" else ""
    bullets = "\n".join(f"- {name}: {text}" for name, text in details.items() if text)
    return f"**{rule.title}.**{note}\n\n{rule.explanation}\n\n```text\n{rule.example}\n```\n\n{bullets}"
