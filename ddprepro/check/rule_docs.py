"""A rule's page, for `explain` and the docs."""

from pathlib import Path

from ddprepro.catalog.selection import CatalogItem, UnknownId, as_id, find_catalog_item
from ddprepro.check.rule import Rule
from ddprepro.check.rules import all_rules


def find_page(name: str, cases_dir: Path | None) -> CatalogItem | Rule:
    """A user's own case may have a rule's name, and then comes first."""
    rules = {rule.id: rule for rule in all_rules()}
    try:
        return find_catalog_item(name, cases_dir, other_ids=list(rules))
    except UnknownId:
        if as_id(name) in rules:
            return rules[as_id(name)]
        raise


def _listed(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def rule_page(rule: Rule) -> str:
    """Markdown, without a heading."""
    facts = {
        "Fix": rule.fix,
        "Needs": rule.needs.description,
        "Cases that show it": _listed(rule.cases),
        "Takes the place of": _listed(rule.supersedes),
        "Gives way to": _listed([other.id for other in all_rules() if rule.id in other.supersedes]),
    }
    return "\n\n".join(
        [
            f"**{rule.title}.**" + (" This is advice, and changes no exit status." if rule.kind == "advice" else ""),
            rule.explanation,
            f"```text\n{rule.example}\n```",
            "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact),
        ]
    )
