"""The check and attach commands."""

import contextlib
import os
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddprepro import api, files
from ddprepro.cli import options as o
from ddprepro.cli.printer import Printer
from ddprepro.errors import UsageError, require_linux
from ddprepro.process.signals import stop_the_calling_shell
from ddprepro.report_files import STDOUT, ReportFile, paths_in
from ddprepro.text import one_line

if TYPE_CHECKING:
    from ddprepro.check.report import CheckReport

_SHOW_CURSOR = b"\x1b[?25h"


class OnDeadlock(str, Enum):
    end = "end"
    report = "report"


def _report_file(json: str | None, recordings: list[Path], command: list[str]) -> ReportFile | None:
    from ddprepro.evidence.storage import LOG, SUMMARY

    if json is None:
        return None
    report_file = ReportFile("json", json, [0, *paths_in(command)], private=True)
    recorded = (os.path.realpath(folder / name) for folder in recordings for name in ("", LOG, SUMMARY))
    if not report_file.is_stdout and os.path.realpath(json) in recorded:
        raise UsageError(f"--json {json} would overwrite the recording")
    return report_file


def _show_and_write(
    printer: Printer, report: "CheckReport", report_file: ReportFile | None, command: str = "check"
) -> int:
    """Returns the exit status. What cannot be written is said after the summary, which must not be lost to it."""
    from ddprepro.cli.screens.check import show_report

    show_report(printer, report, command)
    problems = [report.recording_problem] if report.recording_problem else []
    if report.probe_error:
        error = one_line(report.probe_error)
        problems.append(f"an error in ddprepro's probe ended the job, so run it without check: {error}")
    try:
        if report_file:
            report_file.write(files.as_json(report.as_data()))
    except UsageError as error:
        problems.append(str(error))
    for problem in problems:
        printer.say(f"ddprepro: {problem}")
    was_interrupted_here = report.ending == "interrupted" and report.job_status is not None
    return 2 if problems else 130 if was_interrupted_here else int(report.failed)


def check(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="End the run after N optimizer steps.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="End the run after S seconds, and show where each rank was.")
    ] = None,
    stall: Annotated[
        float, typer.Option(metavar="S", help="After S seconds with no progress, say why, and let the job run.")
    ] = 60,
    on_deadlock: Annotated[
        OnDeadlock, typer.Option(help="End a job whose deadlock is proved, or only report it.")
    ] = OnDeadlock.end,
    record: Annotated[Path | None, o.folder_option(help="Keep the recording in this new folder.")] = None,
    recordings: Annotated[
        list[Path] | None, o.folder_option("--from", help="Analyse a recording; repeat for each node.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Silence this rule.", autocompletion=o.complete_rule)
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if something could not be checked.")] = False,
    job_status: Annotated[
        bool, typer.Option("--job-status", help="Exit with the command's own status, whatever is found.")
    ] = False,
    cases_dir: o.MoreCases = None,
    json: o.Json = None,
) -> None:
    """Run your own training command, and point at what is wrong with it."""
    report_file = _report_file(json, recordings or ([record] if record else []), command or [])
    printer = Printer.lossy_stderr()
    if recordings:
        if command or record or job_status or steps is not None or timeout is not None:
            raise UsageError(
                "--from runs nothing, so it takes no command, --record, --steps, --timeout or --job-status"
            )
        report = api.check_recordings(recordings, ignore=ignore or (), strict=strict, cases_dir=cases_dir)
        raise typer.Exit(_show_and_write(printer, report, report_file))
    if not command:
        raise UsageError("give a command, as in: ddprepro check -- python train.py; or a recording, with --from DIR")
    require_linux()
    import psutil

    report = api.check(
        command,
        steps=steps,
        timeout=timeout,
        stall=stall,
        on_deadlock="end" if on_deadlock is OnDeadlock.end else "report",
        record=record,
        ignore=ignore or (),
        strict=strict,
        cases_dir=cases_dir,
        env=psutil.Process().environ(),  # as it was given: in the C locale, Python adds LC_CTYPE to os.environ
        output="on_stderr" if json == STDOUT else "shown",
        notify=lambda text: printer.say((text, "yellow")),
        foreground=True,
    )
    if report.ending == "steps" and printer.width:
        with contextlib.suppress(OSError):
            os.write(2, _SHOW_CURSOR)  # a progress bar that was killed may have hidden it
    status = _show_and_write(printer, report, report_file)
    if report.died_of_ctrl_c:
        stop_the_calling_shell()
    raise typer.Exit(report.job_status or 0 if job_status else status)


def attach(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The job's launcher, or any of its ranks.")],
    record: Annotated[
        Path | None, o.folder_option(help="Keep the recording in this new folder, for check --from.")
    ] = None,
    json: o.Json = None,
) -> None:
    """Say whether a running job is stuck, where, and why. It is left as it is."""
    report_file = _report_file(json, [record] if record else [], [])
    raise typer.Exit(_show_and_write(Printer.lossy_stderr(), api.attach(pid, record=record), report_file, "attach"))
