"""The commands that show the catalog (list and explain), and the new command, which creates a case."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ddprepro import files
from ddprepro.cli import options
from ddprepro.cli.printer import Printer
from ddprepro.report_files import STDOUT, ReportFile


def list_cases(
    word: Annotated[str, typer.Argument(metavar="[WORD]", help="Search ids, titles, tags and pages for this.")] = "",
    tag: options.Tags = None,
    cases_dir: options.CasesDir = None,
    json: options.Json = None,
) -> None:
    """List or search the cases and the known errors."""
    from ddprepro.catalog.selection import search
    from ddprepro.cli.screens.catalog_list import as_data, show_list

    report_file = ReportFile("json", json) if json is not None else None
    items = search(word, tag or (), cases_dir)
    if report_file:
        report_file.write(files.as_json(as_data(items)))
    if json != STDOUT:
        show_list(Printer(sys.stdout), items)


def explain(
    name: Annotated[
        str, typer.Argument(metavar="ID", help="An id, or a case folder.", autocompletion=options.complete_item_or_rule)
    ],
    cases_dir: options.CasesDir = None,
) -> None:
    """Explain a case, a known error, or a rule of the check command.

    For a case, also show the diff from the broken script to the fixed one.
    """
    from ddprepro.check.rule_docs import find_item_or_rule
    from ddprepro.cli.screens.explain import show_page

    show_page(Printer(sys.stdout), find_item_or_rule(name, cases_dir))


def new(name: Annotated[Path, typer.Argument(metavar="NAME", readable=False, help="The folder to create.")]) -> None:
    """Create a small working case that you can edit."""
    from ddprepro.catalog.scaffold import write_new_case

    write_new_case(name)
    folder = shlex.quote(str(name) if name.is_absolute() else f"./{name}")
    Printer(sys.stdout).print(f"Created {name}. Run it with: ddprepro run {folder}")
