"""The check command."""

from typing import Annotated

import typer

from ddprepro.cli import options as o
from ddprepro.errors import UsageError, check_seconds, require_linux
from ddprepro.supervise.signals import raise_on_interrupt


def check(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")],
    steps: Annotated[int | None, typer.Option(metavar="N", help="End the run after N optimizer steps.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="End the run after S seconds, and show where each rank was.")
    ] = None,
    json: o.Json = None,
) -> None:
    """Run your own training command, and point at what is wrong with it."""
    require_linux()
    from ddprepro.catalog.selection import all_cases
    from ddprepro.check.findings import find_all
    from ddprepro.check.summary import as_report, show_report
    from ddprepro.check.watch import CheckRequest, observe_command
    from ddprepro.report import files
    from ddprepro.report.console import open_console, say

    if steps is not None and steps < 1:
        raise UsageError(f"--steps must be at least 1, not {steps}")
    check_seconds("--timeout", timeout)
    files.check_writable("--json", json)
    cases, console = all_cases(), open_console(stderr=True)
    request = CheckRequest(command, steps, timeout, stdout_to_stderr=json == files.STDOUT)
    raise_on_interrupt()
    observation = observe_command(request, notify=lambda text: say(console, (text, "yellow")))
    findings = find_all(observation, cases)
    report = as_report(observation, findings, cases)
    show_report(console, report, observation)
    if json:
        files.write(json, files.as_json(report))
    raise typer.Exit(130 if observation.ending == "interrupted" else int(bool(findings)))
