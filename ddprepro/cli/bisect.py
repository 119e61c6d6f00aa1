"""The bisect command."""

import shlex
import sys
from typing import Annotated

import typer

from ddprepro import files
from ddprepro.cli import options as o
from ddprepro.errors import UsageError, require_linux
from ddprepro.masking import Masker
from ddprepro.report_files import STDOUT, ReportFile, paths_in


def _case_or_command(words: list[str]) -> tuple[str | None, list[str]]:
    # The parser drops the two dashes, and with them the only sign of which is meant.
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if command == words != []:
        return None, command
    if len(words) == 1 and not command:
        return words[0], []
    raise UsageError("give one case, or a command after two dashes: ddprepro bisect --torch A..B -- python train.py")


def bisect(
    *,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="CASE | -- COMMAND...", autocompletion=o.complete_case)
    ] = None,
    torch: Annotated[str, typer.Option(metavar="A..B", help="The releases to search, such as 2.4..2.14.")],
    packages: o.With = None,
    drop_envs: o.DropEnvs = False,
    cases_dir: o.CasesDir = None,
    gpus: o.Gpus = 2,
    device: o.DeviceChoice = o.Device.auto,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Seconds for each run. [default: as in run; none for a command]")
    ] = None,
    log_dir: o.LogDir = None,
    json: o.Json = None,
) -> None:
    """Find the torch release that changes a case or a command."""
    require_linux()
    from ddprepro.catalog.selection import find_case
    from ddprepro.cli.screens.bisect import BisectDisplay
    from ddprepro.reproduce.bisection.command import Command
    from ddprepro.reproduce.bisection.flow import Bisection
    from ddprepro.reproduce.bisection.script import BrokenScript
    from ddprepro.reproduce.interpreters.extras import parse_extras
    from ddprepro.reproduce.interpreters.releases import Span
    from ddprepro.reproduce.options import RunOptions

    case, command = _case_or_command(words or [])
    if command and (cases_dir or gpus != 2 or device is not o.Device.auto):
        raise UsageError("--cases-dir, --gpus and --device are for a case; a command starts its own ranks")
    span = Span.parse(torch)
    report_file = ReportFile("json", json, paths_in(command), private=True) if json is not None else None
    options = RunOptions(gpus, device.value, timeout=timeout, log_dir=log_dir, extras=parse_extras(packages or ()))
    subject = Command(command, timeout) if case is None else BrokenScript(find_case(case, cases_dir), options)
    display = BisectDisplay(on_stderr=json == STDOUT)
    report = Bisection(subject, options, drop_envs, display).run(span)
    report.command = shlex.join(Masker().command(["ddprepro", *sys.argv[1:]]))
    display.conclusion(report)
    if report_file:
        report_file.write(files.as_json(report.model_dump(mode="json", by_alias=True)))
    if report.error:
        raise UsageError(report.error)
    raise typer.Exit(130 if report.interrupted else int(report.after is None))
