"""The output of `ddprepro list`: the cases and the known errors, as text or as JSON data."""

from itertools import groupby

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import GROUPS, CatalogItem, group_of
from ddprepro.cli.printer import Printer
from ddprepro.text import one_line


def as_data(items: list[CatalogItem]) -> dict[str, object]:
    rows: dict[str, list[object]] = {"cases": [], "entries": []}
    for item in items:
        row = {"id": item.id, "title": item.record.title, "tags": item.record.tags, "path": str(item.folder)}
        rows["cases" if isinstance(item, Case) else "entries"].append(row)
    return {"schema": 1, **rows}


def _heading(item: CatalogItem) -> tuple[str, str]:
    """Return the heading that an item is listed under, and the tag that selects that section, if there is one."""
    if isinstance(item, Case):
        return GROUPS[group_of(item)], group_of(item)
    if item.record.kind == "cause":
        return "Known errors, which are recognised in a log but have no scripts to run", ""
    return "Symptoms and secondary errors, which do not identify a root cause", ""


def show_list(printer: Printer, items: list[CatalogItem]) -> None:
    width = max(len(item.id) for item in items)
    cases: list[CatalogItem] = [item for item in items if isinstance(item, Case)]
    errors: list[CatalogItem] = [item for item in items if not isinstance(item, Case)]
    errors.sort(key=lambda error: (_heading(error), error.id))
    for number, ((heading, group), members) in enumerate(groupby(cases + errors, key=_heading)):
        printer.print("\n" if number else "", (heading, "bold"), (f" (--tag {group})" if group else "", "dim"))
        for item in members:
            tags = " ".join(f"#{tag}" for tag in item.record.tags if tag != group)
            printer.print((f"  {item.id:{width}}", "cyan"), f"  {one_line(item.record.title)}  ", (tags, "dim"))
