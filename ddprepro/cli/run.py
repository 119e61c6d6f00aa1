"""The run and run-all commands."""

from typing import Annotated

import typer

from ddprepro.cli import options as o
from ddprepro.errors import UsageError, require_linux


def run(
    cases: Annotated[
        list[str], typer.Argument(metavar="CASE...", help="Case ids, or folders.", autocompletion=o.complete_case)
    ],
    cases_dir: o.CasesDir = None,
    gpus: o.Gpus = 2,
    device: o.DeviceChoice = o.Device.auto,
    strict: o.Strict = False,
    timeout: o.Timeout = None,
    jobs: o.Jobs = None,
    cold: o.Cold = False,
    verbose: o.Verbose = False,
    torch: o.Torch = None,
    python: o.Python = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    log_dir: o.LogDir = None,
    shard: o.Shard = None,
    nnodes: o.Nnodes = 1,
    node_rank: o.NodeRank = None,
    rdzv_endpoint: o.RdzvEndpoint = None,
    rdzv_timeout: o.RdzvTimeout = 300,
) -> None:
    """Run cases' broken and fixed scripts, and check both."""
    given = dict(locals())
    require_linux()
    from ddprepro.catalog.selection import named_cases
    from ddprepro.cli.run_flow import Request, run_request

    raise typer.Exit(run_request(named_cases(cases, cases_dir), Request.of(given)))


def run_all(
    tag: o.Tags = None,
    exclude: o.Exclude = None,
    cases_dir: o.CasesDir = None,
    gpus: o.Gpus = 2,
    device: o.DeviceChoice = o.Device.auto,
    strict: o.Strict = False,
    timeout: o.Timeout = None,
    jobs: o.Jobs = None,
    cold: o.Cold = False,
    verbose: o.Verbose = False,
    torch: o.Torch = None,
    python: o.Python = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    log_dir: o.LogDir = None,
    shard: o.Shard = None,
    nnodes: o.Nnodes = 1,
    node_rank: o.NodeRank = None,
    rdzv_endpoint: o.RdzvEndpoint = None,
    rdzv_timeout: o.RdzvTimeout = 300,
) -> None:
    """Run every case, or those with a tag."""
    given = dict(locals())
    require_linux()
    from ddprepro.catalog.selection import select_cases
    from ddprepro.cli.run_flow import Request, run_request

    raise typer.Exit(run_request(select_cases(tag or (), exclude or (), cases_dir), Request.of(given)))


def matrix(
    torch: Annotated[list[str], typer.Option(metavar="VERSION", help="A version to run on; repeat for each.")],
    cases: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="[default: all]", autocompletion=o.complete_case)
    ] = None,
    tag: o.Tags = None,
    exclude: o.Exclude = None,
    cases_dir: o.CasesDir = None,
    drop_envs: Annotated[bool, typer.Option("--drop-envs", help="Remove each environment after use.")] = False,
    gpus: o.Gpus = 2,
    device: o.DeviceChoice = o.Device.auto,
    strict: o.Strict = False,
    timeout: o.Timeout = None,
    jobs: o.Jobs = None,
    verbose: o.Verbose = False,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    log_dir: o.LogDir = None,
    shard: o.Shard = None,
) -> None:
    """Run cases, cold, on several torch versions."""
    given = dict(locals(), torch=None, cold=True)
    require_linux()
    from ddprepro.catalog.selection import named_cases, select_cases
    from ddprepro.cli.run_flow import Request, matrix_request

    if cases and (tag or exclude):
        raise UsageError("name cases, or use --tag and --exclude, but not both")
    chosen = named_cases(cases, cases_dir) if cases else select_cases(tag or (), exclude or (), cases_dir)
    raise typer.Exit(matrix_request(chosen, torch, drop_envs, Request.of(given)))


def merge(
    reports: Annotated[list[str], typer.Argument(metavar="REPORT.json...", help="One JSON report from each shard.")],
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
) -> None:
    """Join the JSON reports of shards into one report."""
    from ddprepro.cli.merge_flow import merge_request
    from ddprepro.report.files import Destinations

    raise typer.Exit(merge_request(reports, Destinations(json, junit, markdown)))
