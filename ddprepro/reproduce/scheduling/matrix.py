"""Running cases on one torch version after another."""

import time

from ddprepro.catalog.case import Case
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.execution import Peers
from ddprepro.reproduce.interpreters.store import use_environment
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.model import Environment, MatrixReport, RunReport
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.reproduce.scheduling.suite import prepare_interpreter, run_suite


def run_matrix(
    cells: list[tuple[str, Case]],
    options: RunOptions,
    drop_envs: bool,
    logs: LogFolder,
    listener: Listener,
    into: MatrixReport,
) -> None:
    for version in dict.fromkeys(version for version, _ in cells):
        cases = [case for cell_version, case in cells if cell_version == version]
        # This stands in the report until the version has run, so that one that cannot be built keeps its column.
        unbuilt = Environment.unbuilt(version, options.ranks)
        into.runs.append(RunReport(environment=unbuilt, cases=[], requested_torch=version, interrupted=True))
        try:
            with use_environment(version, listener.note, drop_envs, options.extras) as python:
                interpreter = prepare_interpreter(python, cases, options)
                started = time.monotonic()
                into.runs[-1] = run_suite(cases, interpreter, options, logs, listener, Peers())
                into.runs[-1].requested_torch = version
                listener.summary(into.runs[-1], time.monotonic() - started)
        except UsageError as error:
            into.runs[-1].error, into.runs[-1].interrupted = str(error), False
            listener.summary(into.runs[-1])
        if into.runs[-1].interrupted:
            raise Interrupted
