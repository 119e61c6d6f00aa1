"""What run, run-all and matrix do, step by step."""

import contextlib
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddprepro import __version__
from ddprepro.catalog.case import Case
from ddprepro.environment.interpreter import locate_python
from ddprepro.errors import Interrupted, UsageError
from ddprepro.nodes.cluster import join_cluster
from ddprepro.nodes.topology import Topology
from ddprepro.report.console import open_console
from ddprepro.report.files import Destinations
from ddprepro.report.model import AFFECTED, AnyReport, MatrixReport, RunReport, Shard
from ddprepro.report.terminal import RunDisplay
from ddprepro.running.affected import run_affected
from ddprepro.running.cost import case_cost
from ddprepro.running.logs import LogFolder
from ddprepro.running.matrix import run_matrix
from ddprepro.running.options import RunOptions
from ddprepro.running.shards import parse_shard, take_shard
from ddprepro.running.suite import prepare_interpreter, run_suite
from ddprepro.supervise.execution import Peers
from ddprepro.supervise.signals import ignore_interrupts, raise_on_interrupt
from ddprepro.torch_envs.recipe import parse_version
from ddprepro.torch_envs.store import use_environment


@dataclass(frozen=True)
class Request:
    """A command line, checked before anything runs."""

    options: RunOptions
    destinations: Destinations
    topology: Topology | None
    shard: tuple[int, int] | None
    torch: str | None
    python: str | None
    log_dir: Path | None
    verbose: bool

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Request":
        torch, python, nodes = given["torch"], given.get("python"), given.get("nnodes", 1)
        if torch is not None and torch.strip().lower() == AFFECTED:
            torch = AFFECTED
            if nodes > 1:
                raise UsageError("--torch affected does not work with --nnodes; name one version")
        elif torch is not None:
            if python is not None:
                raise UsageError("give --torch VERSION or --python, not both")
            torch = parse_version(torch)
        return cls(
            options=RunOptions(
                ranks=given["gpus"],
                device=given["device"].value,
                strict=given["strict"],
                timeout=given["timeout"],
                jobs=given["jobs"],
                cold=given["cold"],
                nodes=nodes,
            ),
            destinations=Destinations(given["json"], given["junit"], given["markdown"]),
            topology=Topology.parse(
                nodes, given.get("node_rank"), given.get("rdzv_endpoint"), given.get("rdzv_timeout", 0)
            ),
            shard=None if given["shard"] is None else parse_shard(given["shard"]),
            torch=torch,
            python=None if python is None else locate_python(python),
            log_dir=given["log_dir"],
            verbose=given["verbose"],
        )

    def display(self, brief: bool) -> RunDisplay:
        console = open_console(stderr=self.destinations.use_stdout)
        return RunDisplay(console, self.verbose, brief, name_torch=self.torch == AFFECTED)


def run_request(cases: list[Case], request: Request) -> int:
    options, shard = request.options, None
    if request.shard:
        shard = Shard(index=request.shard[0], count=request.shard[1], cases=[case.id for case in cases])
        cases = take_shard(cases, [case_cost(case, options.cold) for case in cases], *request.shard)
    reports_here = not request.topology or request.topology.node_rank == 0
    display = request.display(brief=not reports_here)
    raise_on_interrupt()
    started = time.monotonic()
    with LogFolder(request.log_dir) as logs:
        if request.torch == AFFECTED:
            report = run_affected(cases, request.python, options, logs, display)
        else:
            report = _run_on_one_torch(cases, request, logs, display)
        ignore_interrupts()
    display.summary(report, time.monotonic() - started)
    report.shard, report.requested_torch = shard, request.torch
    return _conclude(report, request.destinations if reports_here else Destinations())


def _run_on_one_torch(cases: list[Case], request: Request, logs: LogFolder, display: RunDisplay) -> RunReport:
    options = request.options
    with contextlib.ExitStack() as stack:
        python = stack.enter_context(use_environment(request.torch, display.note)) if request.torch else request.python
        interpreter = prepare_interpreter(python, cases, options)
        peers = Peers()
        if request.topology:
            peers = stack.enter_context(join_cluster(request.topology, interpreter, cases, options, display.note))
        report = run_suite(cases, interpreter, options, logs, display, peers)
        ignore_interrupts()
        peers.finish(report)
    return report


def matrix_request(cases: list[Case], versions: list[str], drop_envs: bool, request: Request) -> int:
    versions = list(dict.fromkeys(map(parse_version, versions)))
    cells = [(version, case) for version in versions for case in cases]
    report = MatrixReport(runs=[])
    if request.shard:
        index, count = request.shard
        report.shard = Shard(index=index, count=count, cases=[case.id for case in cases], versions=versions)
        cells = take_shard(cells, [case_cost(case, cold=True) for _, case in cells], index, count)
    display = request.display(brief=True)
    raise_on_interrupt()
    with LogFolder(request.log_dir) as logs:
        try:
            run_matrix(cells, request.options, drop_envs, logs, display, into=report)
        except Interrupted:
            report.interrupted = True
        ignore_interrupts()
    display.matrix(report)
    return _conclude(report, request.destinations)


def _conclude(report: AnyReport, destinations: Destinations) -> int:
    report.ddprepro, report.command = __version__, shlex.join(["ddprepro", *sys.argv[1:]])
    destinations.write(report)
    return 130 if report.interrupted else int(report.failed)
