"""The compare command, which runs a user's job against a reference."""

import os
import shlex
from contextlib import suppress
from typing import Annotated

import typer

from ddprepro import api, files
from ddprepro.cli import options
from ddprepro.cli.printer import Printer
from ddprepro.errors import UsageError
from ddprepro.masking import Masker
from ddprepro.process.signals import raise_on_interrupt
from ddprepro.report_files import ReportFiles, paths_in


def _parse_steps(text: str) -> int | None:
    try:
        return None if text == "all" else int(text)
    except ValueError:
        raise UsageError(f"--steps must be a whole number or 'all', not '{text}'") from None


def compare(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")
    ] = None,
    steps: Annotated[
        str, typer.Option(metavar="N|all", help="Compare N optimizer steps. With all, also compare printed numbers.")
    ] = "5",
    against: Annotated[
        str | None, typer.Option(metavar="'COMMAND'", help="Use this command as the reference, and not one rank.")
    ] = None,
    resumed: Annotated[
        str | None,
        typer.Option(metavar="'COMMAND'", help="Run this command on the checkpoint that the first one saves."),
    ] = None,
    timeout: Annotated[float | None, typer.Option(metavar="S", help="Stop each run after S seconds.")] = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Check that your job trains the same on several ranks as on one.

    With --against or --resumed, compare it with another command, or with itself after a resume.
    Nothing that the runs write is kept. The exit status is 0 for same, 1 for different, and 2 for not comparable.
    """
    from ddprepro.cli.screens.compare import show_comparison

    step_count = _parse_steps(steps)
    if not command:
        raise UsageError("give a command, as in: ddprepro compare -- torchrun --nproc_per_node=2 train.py")
    words = list(command)
    with suppress(ValueError):  # api.compare reports it
        words += shlex.split(against or resumed or "")
    reports = ReportFiles({"json": json, "html": html}, [0, *paths_in(words)], private=True)
    printer = Printer.lossy_stderr()
    raise_on_interrupt()
    report = api.compare(
        command, steps=step_count, against=against, resumed=resumed, timeout=timeout, notify=printer.print
    )

    def render(form: str) -> str:
        if form == "json":
            return files.as_json(report.as_data())
        from ddprepro.html_report.comparison_page import comparison_page

        return comparison_page(report, Masker(words, os.environ))

    show_comparison(printer, report)
    reports.write(render)
    raise typer.Exit(report.exit_status)
