"""What run, run-all and matrix do, step by step."""

import contextlib
import time
from dataclasses import dataclass

from ddprepro import __version__
from ddprepro.catalog.case import Case
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.execution import Peers
from ddprepro.reproduce.interpreters.extras import Extras
from ddprepro.reproduce.interpreters.inspection import locate_python
from ddprepro.reproduce.interpreters.recipe import parse_version
from ddprepro.reproduce.interpreters.store import use_environment
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.nodes.cluster import join_cluster
from ddprepro.reproduce.nodes.topology import Topology
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.model import AFFECTED, MatrixReport, RunReport, Shard
from ddprepro.reproduce.scheduling.affected import run_affected
from ddprepro.reproduce.scheduling.cost import case_cost
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.reproduce.scheduling.matrix import run_matrix
from ddprepro.reproduce.scheduling.shards import parse_shard, take_shard
from ddprepro.reproduce.scheduling.suite import prepare_interpreter, run_suite


@dataclass(frozen=True)
class Target:
    """The torch to run on: a version to build, `affected`, or an interpreter's; with neither, ddprepro's own."""

    torch: str | None
    python: str | None

    @classmethod
    def parse(cls, torch: str | None, python: str | None, nodes: int, extras: Extras) -> "Target":
        if extras and torch is None:
            raise UsageError("--with adds a package to an environment that --torch builds, so it needs --torch")
        if torch is not None and torch.strip().lower() == AFFECTED:
            torch = AFFECTED
            if nodes > 1:
                raise UsageError("--torch affected does not work with --nnodes; name one version")
        elif torch is not None:
            if python is not None:
                raise UsageError("give --torch VERSION or --python, not both")
            torch = parse_version(torch)
        return cls(torch, None if python is None else locate_python(python))


def run_cases(
    cases: list[Case], target: Target, topology: Topology | None, options: RunOptions, listener: Listener
) -> RunReport:
    shard = None
    if options.shard is not None:
        index, count = parse_shard(options.shard)
        shard = Shard(index=index, count=count, cases=[case.id for case in cases])
        cases = take_shard(cases, [case_cost(case, options.cold) for case in cases], index, count)
    listener.starting()
    started = time.monotonic()
    with LogFolder(options.log_dir) as logs:
        if target.torch == AFFECTED:
            report = run_affected(cases, target.python, options, logs, listener)
            listener.finishing()
        else:
            report = _run_on_one_torch(cases, target, topology, options, logs, listener)
    listener.summary(report, time.monotonic() - started)
    report.ddprepro, report.shard, report.requested_torch = __version__, shard, target.torch
    return report


def _run_on_one_torch(
    cases: list[Case],
    target: Target,
    topology: Topology | None,
    options: RunOptions,
    logs: LogFolder,
    listener: Listener,
) -> RunReport:
    with contextlib.ExitStack() as stack:
        python = target.python
        if target.torch:
            python = stack.enter_context(use_environment(target.torch, listener.note, extras=options.extras))
        interpreter = prepare_interpreter(python, cases, options)
        peers = Peers()
        if topology:
            peers = stack.enter_context(join_cluster(topology, interpreter, cases, options, listener.note))
        report = run_suite(cases, interpreter, options, logs, listener, peers)
        listener.finishing()
        peers.finish(report)
    return report


def run_versions(
    cases: list[Case], versions: list[str], drop_envs: bool, options: RunOptions, listener: Listener
) -> MatrixReport:
    versions = list(dict.fromkeys(map(parse_version, versions)))
    cells = [(version, case) for version in versions for case in cases]
    report = MatrixReport(ddprepro=__version__, runs=[])
    if options.shard is not None:
        index, count = parse_shard(options.shard)
        report.shard = Shard(index=index, count=count, cases=[case.id for case in cases], versions=versions)
        cells = take_shard(cells, [case_cost(case, cold=True) for _, case in cells], index, count)
    listener.starting()
    with LogFolder(options.log_dir) as logs:
        try:
            run_matrix(cells, options, drop_envs, logs, listener, into=report)
        except Interrupted:
            report.interrupted = True
        listener.finishing()
    return report
