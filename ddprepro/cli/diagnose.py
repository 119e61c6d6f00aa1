"""The `ddprepro diagnose` command."""

import os
import sys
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
    from ddprepro.diagnose import signature_selftest
    from ddprepro.diagnose.reading.open_logs import STDIN
    from ddprepro.diagnose.report import as_json_data

    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # otherwise pydantic reads the metadata of every installed package
    printer = Printer(sys.stdout)
    if check_signatures:
        if logs or json:
            raise UsageError("--check-signatures cannot be combined with a log or with --json")
        count, problems = signature_selftest.check_signatures(cases_dir)
        for problem in problems:
            printer.print(problem)
        printer.print(f"{counted(count, 'signature')} checked, {counted(len(problems), 'problem')}")
        raise typer.Exit(1 if problems else 0)

    inputs = [0 if log == STDIN else log for log in logs or [STDIN]]
    report_file = ReportFile("json", json, inputs, private=True) if json is not None else None
    if not logs and sys.stdin and sys.stdin.isatty():
        Printer(sys.stderr).print("Paste the log, then press Ctrl-D on an empty line.")
    diagnosis = api.diagnose(logs or [STDIN], cases_dir=cases_dir)
    if report_file:
        report_file.write(files.as_json(as_json_data(diagnosis)))
    if json != STDOUT:
        for line in diagnosis_lines(diagnosis):
            printer.print(line)
    raise typer.Exit(0 if diagnosis.matches or diagnosis.findings else 1)
