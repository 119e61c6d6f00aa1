"""The list, explain and new commands."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ddprepro import files
from ddprepro.cli import options as o
from ddprepro.cli.printer import Printer
from ddprepro.report_files import STDOUT, ReportFile


def list_cases(
    word: Annotated[str, typer.Argument(metavar="[WORD]", help="Search ids, titles, tags and pages.")] = "",
    tag: o.Tags = None,
    cases_dir: o.CasesDir = None,
    json: o.Json = None,
) -> None:
    """List the cases and the entries, or search them."""
    from ddprepro.catalog.selection import search
    from ddprepro.cli.screens.listing import as_data, show_list

    report_file = ReportFile("json", json) if json is not None else None
    found = search(word, tag or (), cases_dir)
    if report_file:
        report_file.write(files.as_json(as_data(found)))
    if json != STDOUT:
        show_list(Printer(sys.stdout), found)


def explain(
    name: Annotated[
        str,
        typer.Argument(
            metavar="CASE|ENTRY|RULE", help="An id, or a folder of your own.", autocompletion=o.complete_page
        ),
    ],
    cases_dir: o.CasesDir = None,
) -> None:
    """Show the page of a case and the diff that fixes it; or of an entry, or of one of check's rules."""
    from ddprepro.check.rule_docs import find_page
    from ddprepro.cli.screens.page import show_page

    show_page(Printer(sys.stdout), find_page(name, cases_dir))


def new(name: Annotated[Path, typer.Argument(metavar="NAME", readable=False, help="The folder to create.")]) -> None:
    """Write a small working case to edit."""
    from ddprepro.catalog.scaffold import write_new_case

    write_new_case(name)
    folder = shlex.quote(str(name) if name.is_absolute() else f"./{name}")
    Printer(sys.stdout).say(f"Wrote {name}. Run it with: ddprepro run {folder}")
