"""The `ddprepro diagnose` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ddprepro import api, files
from ddprepro.cli import options
from ddprepro.cli.printer import Printer
from ddprepro.errors import UsageError
from ddprepro.report_files import STDOUT, ReportFile
from ddprepro.text import counted


def diagnose(
    logs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LOG]...", help="Logs, dumps or folders. Default, or -: standard input."),
    ] = None,
    cases_dir: options.ExtraCasesDir = None,
    json: options.Json = None,
    check_signatures: Annotated[
        bool, typer.Option("--check-signatures", help="Test each signature on its example logs, and exit.")
    ] = False,
) -> None:
    """Find the cause of a failure in a log, in Flight Recorder dumps or in py-spy output, and show the fix."""
    from ddprepro.cli.screens.diagnosis import diagnosis_lines
    from ddprepro.diagnose.reading.sources import STDIN
    from ddprepro.diagnose.report import as_json_data

    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # otherwise pydantic reads the metadata of every installed package
    if check_signatures:
        if logs or json:
            raise UsageError("--check-signatures cannot be combined with a log or with --json")
        raise typer.Exit(_check_signatures(cases_dir))

    inputs = [0 if log == STDIN else log for log in logs or [STDIN]]
    report_file = ReportFile("json", json, inputs, private=True) if json is not None else None
    if not logs and sys.stdin and sys.stdin.isatty():
        Printer(sys.stderr).print("Paste the log, then press Ctrl-D on an empty line.")
    diagnosis = api.diagnose(logs or [STDIN], cases_dir=cases_dir)
    if report_file:
        report_file.write(files.as_json(as_json_data(diagnosis)))
    if json != STDOUT:
        printer = Printer(sys.stdout)
        for line in diagnosis_lines(diagnosis):
            printer.print(line)
    raise typer.Exit(0 if diagnosis.matches or diagnosis.findings else 1)


def _check_signatures(cases_dir: Path | None) -> int:
    from ddprepro.diagnose.signature_selftest import check_signatures

    count, problems = check_signatures(cases_dir)
    for line in [*problems, f"{counted(count, 'signature')} checked, {counted(len(problems), 'problem')}"]:
        Printer(sys.stdout).print(line)
    return 1 if problems else 0
