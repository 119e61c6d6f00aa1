"""The commands that run cases (run, run-all and matrix), and the merge command, which joins their reports."""

import os
import shlex
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ddprepro import api
from ddprepro.cli import options
from ddprepro.cli.option_groups import ReportFlags, RunFlags, TargetFlags, expand_option_groups
from ddprepro.errors import require_linux
from ddprepro.masking import Masker
from ddprepro.process.signals import ignore_interrupts
from ddprepro.report_files import ReportFiles

if TYPE_CHECKING:
    from ddprepro.reproduce.results.model import AnyReport


def _render(report: "AnyReport", form: str) -> str:
    if form == "html":
        from ddprepro.html_report.cases_page import cases_page

        return cases_page(report, os.environ)
    from ddprepro.reproduce.formats import FORMATS

    return FORMATS[form](report)


def _write_and_exit(report: "AnyReport", destinations: ReportFiles | None) -> NoReturn:
    report.command = shlex.join(Masker().command(["ddprepro", *sys.argv[1:]]))
    if destinations:
        destinations.write(partial(_render, report))
    raise typer.Exit(130 if report.interrupted else int(report.failed))


def _run(flags: RunFlags, target: TargetFlags, reports: ReportFlags, **selection: Any) -> NoReturn:
    """Run the selected cases, and exit. With several nodes, only node 0 writes reports and prints full results."""
    from ddprepro.cli.screens.run import RunDisplay
    from ddprepro.reproduce.results.model import AFFECTED

    destinations = ReportFiles(asdict(reports))
    show_torch = (target.torch or "").strip().lower() == AFFECTED
    display = RunDisplay(destinations.use_stdout, flags.verbose, brief=bool(target.node_rank), show_torch=show_torch)
    keywords = asdict(flags) | asdict(target)
    keywords.update(device=flags.device.value, packages=flags.packages or ())
    del keywords["verbose"]
    report = api.run(**selection, **keywords, listener=display)
    _write_and_exit(report, None if target.node_rank else destinations)


@expand_option_groups
def run(
    cases: Annotated[
        list[str], typer.Argument(metavar="CASE...", help="Case ids or folders.", autocompletion=options.complete_case)
    ],
    flags: RunFlags,
    target: TargetFlags,
    reports: ReportFlags,
) -> None:
    """Check that a case's broken script fails and its fix works."""
    _run(flags, target, reports, cases=cases)


@expand_option_groups
def run_all(
    *,
    tag: options.Tags = None,
    exclude: options.Exclude = None,
    flags: RunFlags,
    target: TargetFlags,
    reports: ReportFlags,
) -> None:
    """Run all cases, or the cases that have a tag."""
    _run(flags, target, reports, tags=tag or (), exclude=exclude or ())


@expand_option_groups
def matrix(
    *,
    torch: Annotated[list[str], typer.Option(metavar="VERSION", help="A torch version to run on. Repeat for each.")],
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CASE]...", help="The cases to run. [default: all]", autocompletion=options.complete_case
        ),
    ] = None,
    tag: options.Tags = None,
    exclude: options.Exclude = None,
    drop_envs: options.DropEnvs = False,
    flags: RunFlags,
    reports: ReportFlags,
) -> None:
    """Run cases on several torch versions, and compare the results.

    Every script gets a cold start: it is started as a new process.
    """
    require_linux()
    from ddprepro.catalog.selection import choose_cases
    from ddprepro.cli.screens.run import RunDisplay
    from ddprepro.reproduce.interpreters.extra_packages import parse_extras
    from ddprepro.reproduce.options import RunOptions
    from ddprepro.reproduce.run_commands import run_matrix

    selected = choose_cases(cases or None, tag or (), exclude or (), flags.cases_dir)
    extras = parse_extras(flags.packages or ())
    same_names = {name: getattr(flags, name) for name in ("strict", "timeout", "jobs", "log_dir", "shard")}
    run_options = RunOptions(
        flags.gpus, flags.device.value, cold=True, extras=extras, drop_envs=drop_envs, **same_names
    )
    destinations = ReportFiles(asdict(reports))
    display = RunDisplay(destinations.use_stdout, flags.verbose, brief=True)
    report = run_matrix(selected, torch, run_options, display)
    display.show_matrix(report)
    _write_and_exit(report, destinations)


@expand_option_groups
def merge(
    shards: Annotated[list[str], typer.Argument(metavar="REPORT.json...", help="The JSON report of each CI shard.")],
    reports: ReportFlags,
) -> None:
    """Join the JSON reports of CI shards into one report."""
    from ddprepro.cli.screens.run import show_stored_report
    from ddprepro.reproduce.results.merge import merge_files

    destinations = ReportFiles(asdict(reports), inputs=shards)
    report = merge_files(shards)
    show_stored_report(report, on_stderr=destinations.use_stdout)
    ignore_interrupts()
    destinations.write(partial(_render, report))
    raise typer.Exit(int(report.failed or report.interrupted))
