"""The text that a diagnosis shows for a case or known error. It comes from the item's README.md and case.toml."""

import re

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import CatalogItem, command_line_name
from ddprepro.catalog.signature import JobLauncher


def how_to_confirm(item: CatalogItem) -> str:
    """Return the text that says how to confirm this match, or how to tell its possible causes apart."""
    if item.record.signature and item.record.signature.tell_apart:
        return " ".join(item.record.signature.tell_apart.split())
    if isinstance(item, Case) and item.hang_calls:
        return f"In this case, the ranks wait in {' and '.join(item.hang_calls)}."
    return " ".join(item.section("Tell them apart").split())


def next_command(item: CatalogItem) -> str:
    """Return the command that reproduces a case, or that explains a known error."""
    return f"ddprepro {'run' if isinstance(item, Case) else 'explain'} {command_line_name(item)}"


def run_requirements(case: Case) -> list[str]:
    """Return the versions and hardware that are needed to reproduce the case's error or hang."""
    requires = case.scripts[0].requires
    visible = [expected for expected in case.record.expect if expected.kind != "wrong_result"]
    needs = []
    if visible and all(expected.torch for expected in visible):
        needs.append(f"torch {' or '.join(expected.torch for expected in visible)} (use --torch VERSION)")
    if visible and all(expected.python for expected in visible):
        needs.append(f"Python {' or '.join(expected.python for expected in visible)}")
    if requires.gpus:
        needs.append("a GPU" if requires.gpus == 1 else f"{requires.gpus} GPUs")
    if requires.cpu_build:
        needs.append("a CPU build of torch")
    return needs


def has_several_causes(item: CatalogItem) -> bool:
    """Return True if the page lists several causes. Even a certain match then leaves the user to choose one."""
    return bool(item.section("Tell them apart"))


def _numbered_items(section: str) -> list[str]:
    return [" ".join(text.split()) for text in re.findall(r"(?m)^\d+\. .*(?:\n +.*)*", section)]


def numbered_causes(item: CatalogItem) -> list[str]:
    """Return each entry of the numbered list in the page's "Cause" section as one line, with its number."""
    return _numbered_items(item.section("Cause"))


def launcher_fix(item: CatalogItem, launcher: JobLauncher | None) -> str:
    """Return the item's fix for one launcher, or an empty string if the fix on its page applies."""
    return item.record.signature.fix_for(launcher) if item.record.signature else ""


def _short_form(section: str, numbers: list[int]) -> list[str]:
    """Return the given entries of a section's list without their numbers, or else the section's first paragraph."""
    items = _numbered_items(section)
    if chosen := [items[number - 1].partition(" ")[2] for number in numbers if number <= len(items)]:
        return chosen
    first, *others = section.split("\n\n")
    return [f"{first}\n{others[0]}" if first.endswith(":") and others else first] if first else []


def causes_and_fixes(
    item: CatalogItem, numbers: list[int], launcher: JobLauncher | None
) -> tuple[list[str], list[str]]:
    """Return the texts of the causes with the given numbers, and their fixes. A page with one cause needs none."""
    fix = launcher_fix(item, launcher)
    return _short_form(item.section("Cause"), numbers), [fix] if fix else _short_form(item.fix(), numbers)
