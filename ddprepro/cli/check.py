"""The check command."""

from enum import Enum
from typing import Annotated

import typer

from ddprepro.cli import options as o
from ddprepro.errors import UsageError, check_seconds, require_linux
from ddprepro.supervise.signals import stop_the_calling_shell


class OnDeadlock(str, Enum):
    end = "end"
    report = "report"


def check(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")],
    steps: Annotated[int | None, typer.Option(metavar="N", help="End the run after N optimizer steps.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="End the run after S seconds, and show where each rank was.")
    ] = None,
    on_deadlock: Annotated[
        OnDeadlock, typer.Option(help="End a job whose deadlock is proved, or only report it.")
    ] = OnDeadlock.end,
    job_status: Annotated[
        bool, typer.Option("--job-status", help="Exit with the command's own status, whatever is found.")
    ] = False,
    json: o.Json = None,
) -> None:
    """Run your own training command, and point at what is wrong with it."""
    require_linux()
    import psutil

    from ddprepro.catalog.selection import all_cases
    from ddprepro.check.findings import find_all
    from ddprepro.check.observation import CheckRequest
    from ddprepro.check.observe import observe_command
    from ddprepro.check.summary import as_report, show_report
    from ddprepro.report import files
    from ddprepro.report.console import open_lossy_stderr, say

    if steps is not None and steps < 1:
        raise UsageError(f"--steps must be at least 1, not {steps}")
    check_seconds("--timeout", timeout)
    files.check_writable("--json", json)
    cases, console = all_cases(), open_lossy_stderr()
    request = CheckRequest(
        command,
        psutil.Process().environ(),  # as it was given: in the C locale, Python adds LC_CTYPE to os.environ
        steps,
        timeout,
        end_a_deadlock=on_deadlock is OnDeadlock.end,
        stdout_to_stderr=json == files.STDOUT,
    )
    observation = observe_command(request, notify=lambda text: say(console, (text, "yellow")))
    findings = find_all(observation, cases)
    report = as_report(observation, findings, cases)
    show_report(console, report, observation)
    status = 130 if observation.ending == "interrupted" else int(bool(findings))
    try:
        if json:
            files.write(json, files.as_json(report))
    except UsageError as error:
        say(console, f"ddprepro: {error}")
        status = 2
    if observation.died_of_ctrl_c:
        stop_the_calling_shell()
    raise typer.Exit(observation.job_status if job_status else status)
