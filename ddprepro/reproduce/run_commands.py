"""The top-level steps of the `run`, `run-all` and `matrix` commands."""

import contextlib
import time
from dataclasses import replace

from ddprepro import __version__
from ddprepro.catalog.case import Case
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.interpreters.environment_cache import use_environment
from ddprepro.reproduce.interpreters.inspection import locate_python
from ddprepro.reproduce.interpreters.resolver import parse_version
from ddprepro.reproduce.nodes.node_options import Topology
from ddprepro.reproduce.nodes.node_sync import join_cluster
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import AFFECTED, CiShard, Environment, MatrixReport, RunReport
from ddprepro.reproduce.scheduling.affected_torch import run_affected
from ddprepro.reproduce.scheduling.ci_shards import parse_shard, take_shard
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.scheduling.script_runner import ScriptRunner
from ddprepro.reproduce.scheduling.suite import prepare_interpreter, run_suite
from ddprepro.reproduce.scheduling.time_estimates import case_cost


def select_torch(options: RunOptions, torch: str | None, python: str | None) -> RunOptions:
    """Validate the values of --torch and --python, and return a copy of the options that includes them."""
    if options.extras and torch is None:
        raise UsageError("--with adds a package to an environment that --torch builds, so it needs --torch")
    if torch is not None and torch.strip().lower() == AFFECTED:
        torch = AFFECTED
        if options.nodes > 1:
            raise UsageError("--torch affected does not work with --nnodes; name one version")
    elif torch is not None:
        if python is not None:
            raise UsageError("give --torch VERSION or --python, not both")
        torch = parse_version(torch)
    return replace(options, torch=torch, python=None if python is None else locate_python(python))


def run_cases(cases: list[Case], topology: Topology | None, options: RunOptions, listener: Listener) -> RunReport:
    """Run the cases, or one CI shard of them, as `run` and `run-all` do."""
    shard = None
    if options.shard is not None:
        index, count = parse_shard(options.shard)
        shard = CiShard(index=index, count=count, cases=[case.id for case in cases])
        cases = take_shard(cases, [case_cost(case, options.cold) for case in cases], index, count)
    listener.starting()
    started = time.monotonic()
    with LogFolder(options.log_dir) as logs, contextlib.ExitStack() as stack:
        runner = ScriptRunner(options, logs)
        if options.torch == AFFECTED:
            report = run_affected(cases, options, logs, listener)
        else:
            python = options.python
            if options.torch:
                python = stack.enter_context(use_environment(options.torch, listener.note, extras=options.extras))
            interpreter = prepare_interpreter(python, cases, options)
            if topology:
                runner.peers = stack.enter_context(join_cluster(topology, interpreter, cases, options, listener.note))
            report = run_suite(cases, interpreter, runner, listener)
        listener.finishing()
        runner.peers.sync_exit_status(report)
    listener.summary(report, time.monotonic() - started)
    report.ddprepro = __version__
    report.shard = shard
    report.requested_torch = options.torch
    return report


def run_matrix(cases: list[Case], versions: list[str], options: RunOptions, listener: Listener) -> MatrixReport:
    """Run the cases on each torch version, as `matrix` does. A cell is one case on one version."""
    versions = list(dict.fromkeys(map(parse_version, versions)))
    cells = [(version, case) for version in versions for case in cases]
    report = MatrixReport(ddprepro=__version__, runs=[])
    if options.shard is not None:
        index, count = parse_shard(options.shard)
        report.shard = CiShard(index=index, count=count, cases=[case.id for case in cases], versions=versions)
        cells = take_shard(cells, [case_cost(case, cold=True) for _, case in cells], index, count)
    listener.starting()
    with LogFolder(options.log_dir) as logs:
        try:
            for version in dict.fromkeys(version for version, _ in cells):
                version_cases = [case for cell_version, case in cells if cell_version == version]
                _add_run(report.runs, version, version_cases, ScriptRunner(options, logs), listener)
        except Interrupted:
            report.interrupted = True
        listener.finishing()
    return report


def _add_run(runs: list[RunReport], version: str, cases: list[Case], runner: ScriptRunner, listener: Listener) -> None:
    """Run the cases on one torch version of a matrix, and append the report to `runs`.

    A placeholder is appended first, so that a version that cannot be built still has a column in the matrix.
    """
    options = runner.options
    unbuilt = Environment.unbuilt(version, options.ranks)
    runs.append(RunReport(environment=unbuilt, cases=[], requested_torch=version, interrupted=True))
    try:
        with use_environment(version, listener.note, options.drop_envs, options.extras) as python:
            interpreter = prepare_interpreter(python, cases, options)
            started = time.monotonic()
            runs[-1] = run_suite(cases, interpreter, runner, listener)
            runs[-1].requested_torch = version
            listener.summary(runs[-1], time.monotonic() - started)
    except UsageError as error:
        runs[-1].error = str(error)
        runs[-1].interrupted = False
        listener.summary(runs[-1])
    if runs[-1].interrupted:
        raise Interrupted
