"""The reduce command, which turns a user's failing job into a small case."""

from pathlib import Path
from typing import Annotated

import typer

from ddprepro import api, files
from ddprepro.cli import options
from ddprepro.cli.printer import Printer
from ddprepro.errors import UsageError
from ddprepro.process.signals import raise_on_interrupt
from ddprepro.report_files import ReportFile, paths_in


def reduce(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="Your failing command, unchanged.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the case into this new folder.")] = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop after this time, and keep the best result so far.")
    ] = 600,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Stop the command after N optimizer steps, for a silent fault.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Do not take a finding of this rule as the failure.")
    ] = None,
    allow_unconfined: Annotated[
        bool,
        typer.Option("--allow-unconfined", help="If the kernel allows no sandbox, let the trials change any file."),
    ] = False,
    json: options.Json = None,
) -> None:
    """Shrink a failing job to a small case that anyone can run.

    The failure can be an exception, a hang, or a finding of check. Your own files are never changed.
    The exit status is 0 if the case was confirmed with the real launcher, and 1 if it was not.
    """
    from ddprepro.cli.screens.reduce import show_reduction

    if not command or out is None:
        raise UsageError("give --out and a command, as in: ddprepro reduce --out my_case -- python train.py")
    report_file = None if json is None else ReportFile("json", json, [0, *paths_in(command)], private=True)
    printer = Printer.lossy_stderr()
    raise_on_interrupt()
    report = api.reduce(
        command,
        out=out,
        budget=budget,
        steps=steps,
        ignore=ignore or (),
        allow_unconfined=allow_unconfined,
        notify=printer.print,
    )
    show_reduction(printer, report)
    if report_file:
        report_file.write(files.as_json(report.as_data()))
    raise typer.Exit(report.exit_status)
