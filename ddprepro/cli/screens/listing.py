"""The list of cases and entries."""

from itertools import groupby

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import GROUPS, Known, group_of
from ddprepro.cli.printer import Printer
from ddprepro.text import one_line


def as_data(found: list[Known]) -> dict[str, object]:
    rows: dict[str, list[object]] = {"cases": [], "entries": []}
    for known in found:
        row = {"id": known.id, "title": known.record.title, "tags": known.record.tags, "path": str(known.folder)}
        rows["cases" if isinstance(known, Case) else "entries"].append(row)
    return {"schema": 1, **rows}


def show_list(printer: Printer, found: list[Known]) -> None:
    width = max(len(known.id) for known in found)
    groups = groupby(found, key=lambda known: group_of(known) if isinstance(known, Case) else None)
    for number, (group, members) in enumerate(groups):
        heading = "Recognised in a log, with no scripts to run" if group is None else GROUPS[group]
        printer.say("\n" if number else "", (heading, "bold"), (f" (--tag {group})" if group else "", "dim"))
        for known in members:
            tags = " ".join(f"#{tag}" for tag in known.record.tags if tag != group)
            printer.say((f"  {known.id:{width}}", "cyan"), f"  {one_line(known.record.title)}  ", (tags, "dim"))
