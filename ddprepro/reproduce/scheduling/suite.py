"""Running a list of cases on one interpreter."""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from ddprepro.catalog.case import Case
from ddprepro.errors import Interrupted, NodeLost, UsageError
from ddprepro.process import machine
from ddprepro.reproduce.execution import Peers
from ddprepro.reproduce.interpreters.inspection import Interpreter, inspect_interpreter
from ddprepro.reproduce.launch.placement import missing_requirement, place
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.launch.warm import WarmServer
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.history import caveat
from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport
from ddprepro.reproduce.scheduling.cost import script_cost
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.reproduce.scheduling.script import ScriptRunner
from ddprepro.reproduce.verdicts.judge import Judged, judge_case


def prepare_interpreter(executable: str | None, cases: list[Case], options: RunOptions) -> Interpreter:
    """An `executable` of None is ddprepro's own."""
    interpreter = inspect_interpreter(executable or sys.executable, cases, hide_gpus=options.device == "cpu")
    placement = place(interpreter, options.ranks)
    if options.device == "cuda" and not placement.gpus:
        raise UsageError(f"--device cuda needs a GPU, but {placement.gpu_problem}")
    return interpreter


def describe_environment(interpreter: Interpreter, options: RunOptions) -> Environment:
    placement = place(interpreter, options.ranks, options.nodes)
    return Environment(
        python=interpreter.python,
        torch=interpreter.torch,
        device=placement.device,
        backend=placement.backend,
        world_size=placement.world_size,
        nodes=placement.nodes,
        gpus=[interpreter.gpus[gpu] for gpu in placement.gpus],
        gpu_problem=placement.gpu_problem,
        hardware=machine.hardware(),
    )


def run_suite(
    cases: list[Case],
    interpreter: Interpreter,
    options: RunOptions,
    logs: LogFolder,
    listener: Listener,
    peers: Peers,
    shared_server: WarmServer | None = None,
) -> RunReport:
    """An interruption, or the loss of a node, ends the run with the results so far. A shared server outlives it."""
    report = RunReport(environment=describe_environment(interpreter, options), cases=[])
    listener.header(report.environment)
    plans = _plans(cases, interpreter, options)
    runner = ScriptRunner(options, logs, peers)
    results = _Results(cases, report.environment, options.strict, listener)
    # Nodes must take the scripts one at a time, in the same order.
    pool = ThreadPoolExecutor(1 if options.nodes > 1 else options.jobs or machine.default_jobs(options.ranks))
    try:
        runner.server = shared_server or start_server(cases, interpreter, options)
        with listener.live(len(plans)):
            _run_plans(plans, runner, pool, results, listener)
    except Interrupted:
        report.interrupted = True
    except NodeLost as lost:
        report.error = str(lost)
    finally:
        runner.stop.set()
        pool.shutdown(cancel_futures=True)
        if runner.server and not shared_server:
            runner.server.close()
    report.cases = results.finish()
    return report


def _plans(cases: list[Case], interpreter: Interpreter, options: RunOptions) -> list[Plan]:
    return [Plan.of(case, s, interpreter, options.ranks, options.nodes) for case in cases for s in case.scripts]


def start_server(cases: list[Case], interpreter: Interpreter, options: RunOptions) -> WarmServer | None:
    warm = [
        plan
        for plan in _plans(cases, interpreter, options)
        if plan.can_start_warm and not missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
    ]
    return WarmServer(interpreter.executable, warm) if warm and not options.cold else None


@dataclass(frozen=True)
class _Finished:
    plan: Plan
    judged: Judged
    started: float
    ended: float


def _run_timed(runner: ScriptRunner, plan: Plan) -> _Finished:
    started = time.monotonic()
    return _Finished(plan, runner.run(plan), started, time.monotonic())


class _Results:
    """Gathers scripts into cases, and shows the cases in their given order, whatever order they end in."""

    def __init__(self, cases: list[Case], environment: Environment, strict: bool, listener: Listener) -> None:
        self._ids = [case.id for case in cases]
        self._environment, self._strict, self._listener = environment, strict, listener
        self._scripts: dict[str, dict[str, _Finished]] = {case.id: {} for case in cases}
        self._cases: dict[str, CaseResult] = {}
        self._shown = 0

    def _conclude(self, scripts: list[_Finished]) -> CaseResult:
        result = judge_case(scripts[0].plan, [script.judged for script in scripts], self._strict)
        result.reason += caveat(scripts[0].plan.case, result, self._environment)
        ran = [script for script in scripts if script.judged.result.start]
        result.elapsed = round(max(s.ended for s in ran) - min(s.started for s in ran), 3) if ran else 0.0
        return result

    def add(self, finished: _Finished) -> None:
        case = finished.plan.case
        scripts = self._scripts[case.id]
        scripts[finished.plan.script.name] = finished
        if len(scripts) == len(case.scripts):
            self._cases[case.id] = self._conclude([scripts[script.name] for script in case.scripts])
        while self._shown < len(self._ids) and self._ids[self._shown] in self._cases:
            self._shown += 1
            self._listener.case(self._cases[self._ids[self._shown - 1]])

    def finish(self) -> list[CaseResult]:
        for case_id in self._ids[self._shown :]:
            if case_id in self._cases:
                self._listener.case(self._cases[case_id])
        return [self._cases[case_id] for case_id in self._ids if case_id in self._cases]


def _run_plans(
    plans: list[Plan], runner: ScriptRunner, pool: ThreadPoolExecutor, results: _Results, listener: Listener
) -> None:
    costs: dict[str, float] = {}
    for plan in plans:
        costs[plan.case.id] = costs.get(plan.case.id, 0) + script_cost(plan.case, plan.script, runner.server is None)
    longest_first = sorted(plans, key=lambda plan: -costs[plan.case.id])
    pending = {pool.submit(_run_timed, runner, plan): plan for plan in longest_first}
    ended: SimpleQueue[Future[_Finished]] = SimpleQueue()
    for future in pending:
        future.add_done_callback(ended.put)
    while pending:
        running = [f"{plan.case.id}/{plan.script.name}" for future, plan in pending.items() if future.running()]
        listener.progress(len(plans) - len(pending), running)
        try:
            future = ended.get(timeout=0.25)
        except Empty:
            continue
        del pending[future]
        results.add(future.result())
