"""Runs a list of cases on one interpreter, several scripts at a time."""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from ddprepro.catalog.case import Case
from ddprepro.errors import Interrupted, NodeLost, UsageError
from ddprepro.process import machine
from ddprepro.reproduce.execution import PeerNodes
from ddprepro.reproduce.interpreters.inspection import Interpreter, inspect_interpreter
from ddprepro.reproduce.launch.placement import missing_requirement, place_ranks
from ddprepro.reproduce.launch.plan import LaunchPlan
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport
from ddprepro.reproduce.results.stored_runs import untested_setup_warning
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.scheduling.script_runner import ScriptRunner
from ddprepro.reproduce.scheduling.time_estimates import script_cost
from ddprepro.reproduce.verdicts.judge import JudgedScript, judge_case


def prepare_interpreter(executable: str | None, cases: list[Case], options: RunOptions) -> Interpreter:
    """Inspect an interpreter (by default ddprepro's own) and check that it can use the requested device."""
    interpreter = inspect_interpreter(executable or sys.executable, cases, hide_gpus=options.device == "cpu")
    placement = place_ranks(interpreter, options.ranks)
    if options.device == "cuda" and not placement.gpus:
        raise UsageError(f"--device cuda needs a GPU, but {placement.gpu_problem}")
    return interpreter


def describe_environment(interpreter: Interpreter, options: RunOptions) -> Environment:
    placement = place_ranks(interpreter, options.ranks, options.nodes)
    return Environment(
        python=interpreter.python,
        torch=interpreter.torch,
        device=placement.device,
        backend=placement.backend,
        world_size=placement.world_size,
        nodes=placement.nodes,
        gpus=[interpreter.gpus[gpu] for gpu in placement.gpus],
        gpu_problem=placement.gpu_problem,
        hardware=machine.describe_hardware(),
    )


def run_suite(
    cases: list[Case],
    interpreter: Interpreter,
    options: RunOptions,
    logs: LogFolder,
    listener: Listener,
    peers: PeerNodes,
    shared_server: WarmServer | None = None,
) -> RunReport:
    """Run the cases and return their report.

    After an interruption or the loss of a node, the report holds the results so far. `shared_server` is left running.
    """
    report = RunReport(environment=describe_environment(interpreter, options), cases=[])
    listener.header(report.environment)
    plans = _make_plans(cases, interpreter, options)
    runner = ScriptRunner(options, logs, peers)
    collector = _ResultCollector(cases, report.environment, options.strict, listener)
    # In a multi-node run, all nodes must run the scripts one at a time and in the same order.
    pool = ThreadPoolExecutor(1 if options.nodes > 1 else options.jobs or machine.default_parallel_jobs(options.ranks))
    try:
        runner.server = shared_server or start_warm_server(cases, interpreter, options)
        with listener.live(len(plans)):
            _run_plans(plans, runner, pool, collector, listener)
    except Interrupted:
        report.interrupted = True
    except NodeLost as error:
        report.error = str(error)
    finally:
        runner.stop.set()
        pool.shutdown(cancel_futures=True)
        if runner.server and not shared_server:
            runner.server.close()
    report.cases = collector.finish()
    return report


def _make_plans(cases: list[Case], interpreter: Interpreter, options: RunOptions) -> list[LaunchPlan]:
    return [
        LaunchPlan.for_script(case, s, interpreter, options.ranks, options.nodes)
        for case in cases
        for s in case.scripts
    ]


def start_warm_server(cases: list[Case], interpreter: Interpreter, options: RunOptions) -> WarmServer | None:
    """Start the warm-start server, or return None if no script would use it."""
    warm_plans = [
        plan
        for plan in _make_plans(cases, interpreter, options)
        if plan.can_start_warm and not missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
    ]
    return WarmServer(interpreter.executable, warm_plans) if warm_plans and not options.cold else None


@dataclass(frozen=True)
class _FinishedScript:
    """The result of a script, with the times at which it started and ended."""

    plan: LaunchPlan
    judged: JudgedScript
    started: float
    ended: float


def _run_timed(runner: ScriptRunner, plan: LaunchPlan) -> _FinishedScript:
    started = time.monotonic()
    return _FinishedScript(plan, runner.run(plan), started, time.monotonic())


class _ResultCollector:
    """Combines script results into case results, and reports the cases to the listener in the order requested."""

    def __init__(self, cases: list[Case], environment: Environment, strict: bool, listener: Listener) -> None:
        self._ids = [case.id for case in cases]
        self._environment = environment
        self._strict = strict
        self._listener = listener
        self._scripts: dict[str, dict[str, _FinishedScript]] = {case.id: {} for case in cases}
        self._cases: dict[str, CaseResult] = {}
        self._reported_count = 0

    def _judge(self, scripts: list[_FinishedScript]) -> CaseResult:
        result = judge_case(scripts[0].plan, [script.judged for script in scripts], self._strict)
        result.reason += untested_setup_warning(scripts[0].plan.case, result, self._environment)
        ran = [script for script in scripts if script.judged.result.start]
        result.elapsed = round(max(s.ended for s in ran) - min(s.started for s in ran), 3) if ran else 0.0
        return result

    def add(self, finished: _FinishedScript) -> None:
        case = finished.plan.case
        scripts = self._scripts[case.id]
        scripts[finished.plan.script.name] = finished
        if len(scripts) == len(case.scripts):
            self._cases[case.id] = self._judge([scripts[script.name] for script in case.scripts])
        while self._reported_count < len(self._ids) and self._ids[self._reported_count] in self._cases:
            self._listener.case(self._cases[self._ids[self._reported_count]])
            self._reported_count += 1

    def finish(self) -> list[CaseResult]:
        """Report the finished cases that were waiting behind an unfinished case. Return all finished cases."""
        for case_id in self._ids[self._reported_count :]:
            if case_id in self._cases:
                self._listener.case(self._cases[case_id])
        return [self._cases[case_id] for case_id in self._ids if case_id in self._cases]


def _run_plans(
    plans: list[LaunchPlan],
    runner: ScriptRunner,
    pool: ThreadPoolExecutor,
    collector: _ResultCollector,
    listener: Listener,
) -> None:
    """Run the scripts in the pool, the slowest cases first, and report progress until all have finished."""
    costs: dict[str, float] = {}
    for plan in plans:
        costs[plan.case.id] = costs.get(plan.case.id, 0) + script_cost(plan.case, plan.script, runner.server is None)
    longest_first = sorted(plans, key=lambda plan: -costs[plan.case.id])
    pending = {pool.submit(_run_timed, runner, plan): plan for plan in longest_first}
    completed: SimpleQueue[Future[_FinishedScript]] = SimpleQueue()
    for future in pending:
        future.add_done_callback(completed.put)
    while pending:
        running = [f"{plan.case.id}/{plan.script.name}" for future, plan in pending.items() if future.running()]
        listener.progress(len(plans) - len(pending), running)
        try:
            future = completed.get(timeout=0.25)
        except Empty:
            continue
        del pending[future]
        collector.add(future.result())
