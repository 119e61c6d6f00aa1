"""The list of cases and entries."""

from itertools import groupby

from ddprepro.catalog.case import Case
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import GROUPS, CatalogItem, group_of
from ddprepro.cli.printer import Printer
from ddprepro.text import one_line


def as_data(found: list[CatalogItem]) -> dict[str, object]:
    rows: dict[str, list[object]] = {"cases": [], "entries": []}
    for known in found:
        row = {"id": known.id, "title": known.record.title, "tags": known.record.tags, "path": str(known.folder)}
        rows["cases" if isinstance(known, Case) else "entries"].append(row)
    return {"schema": 1, **rows}


def _heading(known: CatalogItem) -> tuple[str, str]:
    """With the tag that selects its members, if one does."""
    if isinstance(known, Case):
        return GROUPS[group_of(known)], group_of(known)
    if known.record.kind == "cause":
        return "Recognised in a log, with no scripts to run", ""
    return "Symptoms and after-effects, which name no cause", ""


def show_list(printer: Printer, found: list[CatalogItem]) -> None:
    width = max(len(known.id) for known in found)
    cases: list[CatalogItem] = [known for known in found if isinstance(known, Case)]
    entries = sorted(
        (known for known in found if isinstance(known, KnownError)), key=lambda one: (_heading(one), one.id)
    )
    for number, ((heading, group), members) in enumerate(groupby(cases + list[CatalogItem](entries), key=_heading)):
        printer.say("\n" if number else "", (heading, "bold"), (f" (--tag {group})" if group else "", "dim"))
        for known in members:
            tags = " ".join(f"#{tag}" for tag in known.record.tags if tag != group)
            printer.say((f"  {known.id:{width}}", "cyan"), f"  {one_line(known.record.title)}  ", (tags, "dim"))
