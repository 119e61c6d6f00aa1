"""The bisect command, which finds the torch release that changes the behaviour of a case or a command."""

import shlex
import sys
from typing import Annotated

import typer

from ddprepro import files
from ddprepro.cli import options
from ddprepro.errors import UsageError, require_linux
from ddprepro.masking import Masker
from ddprepro.report_files import STDOUT, ReportFile, paths_in


def _case_or_command(words: list[str]) -> tuple[str, list[str]]:
    """Return (case, command), one of them empty. Only "--" tells them apart, and only sys.argv still has it."""
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if command and command == words:
        return "", command
    if len(words) == 1 and not command:
        return words[0], []
    raise UsageError("give one case, or a command after --, as in: ddprepro bisect --torch A..B -- python train.py")


def bisect(
    *,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="CASE | -- COMMAND...", autocompletion=options.complete_case)
    ] = None,
    torch: Annotated[str, typer.Option(metavar="A..B", help="The range of releases to search, such as 2.4..2.14.")],
    packages: options.Packages = None,
    drop_envs: options.DropEnvs = False,
    cases_dir: options.CasesDir = None,
    gpus: options.Gpus = 2,
    device: options.DeviceChoice = options.Device.auto,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="Stop each run after S seconds. [default: that of 'run'; none for a command]"),
    ] = None,
    log_dir: options.LogDir = None,
    json: options.Json = None,
) -> None:
    """Find the torch release that breaks or fixes a case or a command."""
    require_linux()
    from ddprepro.catalog.selection import find_case
    from ddprepro.cli.screens.bisect import BisectDisplay
    from ddprepro.reproduce.bisection.bisect_command import Bisection
    from ddprepro.reproduce.bisection.broken_script import BisectedScript
    from ddprepro.reproduce.bisection.user_command import BisectedCommand
    from ddprepro.reproduce.interpreters.extra_packages import parse_extras
    from ddprepro.reproduce.interpreters.release_range import ReleaseRange
    from ddprepro.reproduce.options import RunOptions

    case, command = _case_or_command(words or [])
    if command and (cases_dir or gpus != 2 or device is not options.Device.auto):
        raise UsageError("--cases-dir, --gpus and --device apply only to a case; leave them out for a command")
    span = ReleaseRange.parse(torch)
    report_file = ReportFile("json", json, paths_in(command), private=True) if json is not None else None
    extras = parse_extras(packages or ())
    run_options = RunOptions(gpus, device.value, timeout=timeout, log_dir=log_dir, extras=extras, drop_envs=drop_envs)
    subject = BisectedCommand(command, timeout) if command else BisectedScript(find_case(case, cases_dir), run_options)
    display = BisectDisplay(on_stderr=json == STDOUT)
    report = Bisection(subject, run_options, display).run(span)
    report.command = shlex.join(Masker().command(["ddprepro", *sys.argv[1:]]))
    display.show_result(report)
    if report_file:
        report_file.write(files.as_json(report.model_dump(mode="json", by_alias=True)))
    if report.error:
        raise UsageError(report.error)
    raise typer.Exit(130 if report.interrupted else int(report.after is None))
