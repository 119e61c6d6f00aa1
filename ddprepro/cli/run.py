"""The run, run-all, matrix and merge commands."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ddprepro import api
from ddprepro.cli import options as o
from ddprepro.cli.flags import HowToRun, Reports, WhereToRun, with_groups
from ddprepro.errors import require_linux
from ddprepro.masking import Masker
from ddprepro.process.signals import ignore_interrupts

if TYPE_CHECKING:
    from ddprepro.reproduce.formats import Destinations
    from ddprepro.reproduce.results.model import AnyReport


def _destinations(reports: Reports, inputs: Sequence[str] = ()) -> "Destinations":
    from ddprepro.reproduce.formats import Destinations

    return Destinations(asdict(reports), inputs)


def _conclude(report: "AnyReport", destinations: "Destinations | None") -> NoReturn:
    report.command = shlex.join(Masker().command(["ddprepro", *sys.argv[1:]]))
    if destinations:
        destinations.write(report)
    raise typer.Exit(130 if report.interrupted else int(report.failed))


def _run(
    cases: list[str] | None, tags: list[str], exclude: list[str], how: HowToRun, where: WhereToRun, reports: Reports
) -> NoReturn:
    from ddprepro.cli.screens.run import RunDisplay
    from ddprepro.reproduce.results.model import AFFECTED

    destinations, reports_here = _destinations(reports), not where.node_rank
    name_torch = (where.torch or "").strip().lower() == AFFECTED
    report = api.run(
        cases,
        tags=tags,
        exclude=exclude,
        cases_dir=how.cases_dir,
        gpus=how.gpus,
        device=how.device.value,
        strict=how.strict,
        timeout=how.timeout,
        jobs=how.jobs,
        log_dir=how.log_dir,
        shard=how.shard,
        packages=how.packages or (),
        listener=RunDisplay(destinations.use_stdout, how.verbose, brief=not reports_here, name_torch=name_torch),
        **asdict(where),
    )
    _conclude(report, destinations if reports_here else None)


@with_groups
def run(
    cases: Annotated[
        list[str], typer.Argument(metavar="CASE...", help="Case ids, or folders.", autocompletion=o.complete_case)
    ],
    how: HowToRun,
    where: WhereToRun,
    reports: Reports,
) -> None:
    """Run cases' broken and fixed scripts, and check both."""
    _run(cases, [], [], how, where, reports)


@with_groups
def run_all(
    *, tag: o.Tags = None, exclude: o.Exclude = None, how: HowToRun, where: WhereToRun, reports: Reports
) -> None:
    """Run every case, or those with a tag."""
    _run(None, tag or [], exclude or [], how, where, reports)


@with_groups
def matrix(
    *,
    torch: Annotated[list[str], typer.Option(metavar="VERSION", help="A version to run on; repeat for each.")],
    cases: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="[default: all]", autocompletion=o.complete_case)
    ] = None,
    tag: o.Tags = None,
    exclude: o.Exclude = None,
    drop_envs: o.DropEnvs = False,
    how: HowToRun,
    reports: Reports,
) -> None:
    """Run cases, cold, on several torch versions."""
    require_linux()
    from ddprepro.catalog.selection import choose_cases
    from ddprepro.cli.screens.run import RunDisplay
    from ddprepro.reproduce.flow import run_versions
    from ddprepro.reproduce.interpreters.extras import parse_extras
    from ddprepro.reproduce.options import RunOptions

    chosen = choose_cases(cases or None, tag or (), exclude or (), how.cases_dir)
    options = RunOptions(
        how.gpus,
        how.device.value,
        how.strict,
        how.timeout,
        how.jobs,
        cold=True,
        log_dir=how.log_dir,
        shard=how.shard,
        extras=parse_extras(how.packages or ()),
    )
    destinations = _destinations(reports)
    display = RunDisplay(destinations.use_stdout, how.verbose, brief=True)
    report = run_versions(chosen, torch, drop_envs, options, display)
    display.matrix(report)
    _conclude(report, destinations)


@with_groups
def merge(
    shards: Annotated[list[str], typer.Argument(metavar="REPORT.json...", help="One JSON report from each shard.")],
    reports: Reports,
) -> None:
    """Join the JSON reports of shards into one report."""
    from ddprepro.cli.screens.run import show_whole_report
    from ddprepro.reproduce.results.merge import merge_files

    destinations = _destinations(reports, inputs=shards)
    report = merge_files(shards)
    show_whole_report(report, on_stderr=destinations.use_stdout)
    ignore_interrupts()
    destinations.write(report)
    raise typer.Exit(int(report.failed or report.interrupted))
