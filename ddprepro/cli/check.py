"""The commands that examine a user's own job: check, which runs it, and attach, for a job that is already running."""

import contextlib
import os
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddprepro import api, files
from ddprepro.cli import options
from ddprepro.cli.printer import Printer
from ddprepro.errors import UsageError, require_linux
from ddprepro.masking import Masker
from ddprepro.process.signals import stop_the_calling_shell
from ddprepro.report_files import ReportFiles, paths_in

if TYPE_CHECKING:
    from ddprepro.check.report import CheckReport

_SHOW_CURSOR = b"\x1b[?25h"


class OnDeadlock(str, Enum):
    """The values of --on-deadlock."""

    end = "end"
    report = "report"


def _report_files(json: str | None, html: str | None, recordings: list[Path], command: list[str]) -> ReportFiles:
    """Return the destinations of the reports, which must be neither inputs of the command nor parts of a recording."""
    from ddprepro.evidence.storage import EVENTS_FILE, SUMMARY_FILE

    reports = ReportFiles({"json": json, "html": html}, [0, *paths_in(command)], private=True)
    recorded = {os.path.realpath(folder / name) for folder in recordings for name in ("", EVENTS_FILE, SUMMARY_FILE)}
    for form, file in reports.files.items():
        if not file.is_stdout and os.path.realpath(file.name) in recorded:
            raise UsageError(f"--{form} {file.name} would overwrite the recording; give another name")
    return reports


def _show_and_write(
    report: "CheckReport", reports: ReportFiles, masker: Masker, subcommand: str = "check", folder: Path = Path()
) -> int:
    """Print the summary, write the reports, and return the exit status. `folder` is the job's working folder.

    The summary comes first, so that the user still gets it if a report or the recording cannot be written.
    """
    from ddprepro.check import summary_text
    from ddprepro.cli.screens.check import show_report

    def render(form: str) -> str:
        if form == "json":
            return files.as_json(report.as_data())
        from ddprepro.html_report.job_page import job_page

        return job_page(report, subcommand, masker, folder)

    printer = Printer.lossy_stderr()
    show_report(printer, report, subcommand)
    problems = summary_text.problems(report)
    try:
        reports.write(render)
    except UsageError as error:
        problems.append(str(error))
    for problem in problems:
        printer.print(f"ddprepro: {problem}")
    if problems:
        return 2
    is_live_job = report.job_status is not None
    return 130 if is_live_job and report.ending == "interrupted" else int(report.failed)


def check(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="Your training command, unchanged.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Stop the job after N optimizer steps.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Stop the job after S seconds, and show where each rank was.")
    ] = None,
    stall: Annotated[
        float, typer.Option(metavar="S", help="Report a stall after S seconds without progress. The job keeps running.")
    ] = 60,
    on_deadlock: Annotated[
        OnDeadlock, typer.Option(help="When a deadlock is proved, kill the job (end) or only report it (report).")
    ] = OnDeadlock.end,
    record: Annotated[Path | None, options.folder_option(help="Save a recording in this new folder.")] = None,
    recordings: Annotated[
        list[Path] | None, options.folder_option("--from", help="Analyse a saved recording. Repeat for each node.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Ignore a rule.", autocompletion=options.complete_rule)
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if anything was not checked.")] = False,
    job_status: Annotated[
        bool, typer.Option("--job-status", help="Exit with the command's own status, even if there are findings.")
    ] = False,
    cases_dir: options.ExtraCasesDir = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Run your training job, and find errors, hangs and silent bugs."""
    reports = _report_files(json, html, recordings or ([record] if record else []), command or [])
    masker = Masker(command or [], os.environ)
    printer = Printer.lossy_stderr()
    if recordings:
        if command or record or job_status or steps is not None or timeout is not None:
            raise UsageError("--from runs no job; leave out the command, --record, --steps, --timeout and --job-status")
        report = api.check_recordings(recordings, ignore=ignore or (), strict=strict, cases_dir=cases_dir)
        raise typer.Exit(_show_and_write(report, reports, masker))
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
        env=psutil.Process().environ(),  # not os.environ, to which Python adds LC_CTYPE in the C locale
        output="on_stderr" if reports.use_stdout else "shown",
        notify=lambda text: printer.print((text, "yellow")),
        foreground=True,
    )
    if report.ending == "steps" and printer.width:
        with contextlib.suppress(OSError):
            os.write(2, _SHOW_CURSOR)  # a progress bar that was killed may have left the cursor hidden
    status = _show_and_write(report, reports, masker)
    if report.died_of_ctrl_c:
        stop_the_calling_shell()
    raise typer.Exit((report.job_status or 0) if job_status else status)


def attach(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The process id of the job's launcher or of any rank.")],
    record: Annotated[Path | None, options.folder_option(help="Save a recording in this new folder.")] = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Report whether a running job is stuck, and where and why.

    The job is not stopped or changed.
    """
    reports = _report_files(json, html, [record] if record else [], [])
    require_linux()
    from ddprepro.check.record.attach import job_masker

    masker = job_masker(pid)  # The job may exit before the report is written.
    report = api.attach(pid, record=record)
    raise typer.Exit(_show_and_write(report, reports, masker, "attach", Path(f"/proc/{pid}/cwd")))
