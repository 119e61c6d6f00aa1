"""Runs a list of cases on one interpreter, several scripts at a time."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue

from ddprepro.catalog.case import Case
from ddprepro.catalog.fix_diff import reported_diff
from ddprepro.errors import Interrupted, NodeLost, UsageError
from ddprepro.process import machine
from ddprepro.reproduce.interpreters.inspection import Interpreter, inspect_interpreter
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import missing_requirement, place_ranks
from ddprepro.reproduce.launch.warm_server import WarmServer, modules_to_import
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport
from ddprepro.reproduce.results.stored_runs import untested_setup_warning
from ddprepro.reproduce.scheduling.script_runner import ScriptRunner
from ddprepro.reproduce.scheduling.time_estimates import case_cost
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


def run_suite(cases: list[Case], interpreter: Interpreter, runner: ScriptRunner, listener: Listener) -> RunReport:
    """Run the cases, pass their results to the listener in the order of `cases`, and return their report.

    After an interruption or the loss of a node, the report holds the results so far. A runner serves only one suite. If
    it already has a warm-start server, that server is left running.
    """
    options = runner.options
    report = RunReport(environment=describe_environment(interpreter, options), cases=[])
    listener.header(report.environment)
    plans = _make_plans(cases, interpreter, options)
    results: dict[str, CaseResult] = {}
    unreported = [case.id for case in cases]
    owns_server = runner.server is None
    # In a multi-node run, all nodes must run the scripts one at a time and in the same order.
    pool = ThreadPoolExecutor(1 if options.nodes > 1 else options.jobs or machine.default_parallel_jobs(options.ranks))
    try:
        runner.server = runner.server or start_warm_server(cases, interpreter, options)
        with listener.live(len(plans)):
            for case, result in _run_plans(plans, runner, pool, listener):
                result.reason += untested_setup_warning(case, result, report.environment)
                results[case.id] = result
                while unreported and unreported[0] in results:
                    listener.case(results[unreported.pop(0)])
    except Interrupted:
        report.interrupted = True
    except NodeLost as error:
        report.error = str(error)
    finally:
        runner.stop.set()
        pool.shutdown(cancel_futures=True)
        if runner.server and owns_server:
            runner.server.close()
    report.cases = [results[case.id] for case in cases if case.id in results]
    for result in report.cases:
        if result.id in unreported:  # it was waiting behind a case that never finished
            listener.case(result)
    return report


def _make_plans(cases: list[Case], interpreter: Interpreter, options: RunOptions) -> list[LaunchPlan]:
    scripts = [(case, script) for case in cases for script in case.scripts]
    return [LaunchPlan.for_script(case, script, interpreter, options.ranks, options.nodes) for case, script in scripts]


def start_warm_server(cases: list[Case], interpreter: Interpreter, options: RunOptions) -> WarmServer | None:
    """Start the warm-start server, or return None if no script would use it."""
    warm_plans = [
        plan
        for plan in _make_plans(cases, interpreter, options)
        if plan.can_start_warm and not missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
    ]
    return (
        WarmServer(interpreter.executable, modules_to_import(warm_plans)) if warm_plans and not options.cold else None
    )


def _run_plans(
    plans: list[LaunchPlan], runner: ScriptRunner, pool: ThreadPoolExecutor, listener: Listener
) -> Iterator[tuple[Case, CaseResult]]:
    """Run the scripts in the pool, the slowest cases first. Yield each case's result when its last script finishes."""
    times: dict[str, list[float]] = defaultdict(list)  # by case id: when its scripts started and ended

    def run_timed(plan: LaunchPlan) -> JudgedScript:
        started = time.monotonic()
        judged = runner.run(plan)
        if judged.result.start:
            times[plan.case.id].extend([started, time.monotonic()])
        return judged

    longest_first = sorted(plans, key=lambda plan: -case_cost(plan.case, cold=runner.server is None))
    submitted = {pool.submit(run_timed, plan): plan for plan in longest_first}
    pending = set(submitted)
    completed: SimpleQueue[Future[JudgedScript]] = SimpleQueue()
    for future in submitted:
        future.add_done_callback(completed.put)
    while pending:
        running = [f"{plan.case.id}/{plan.script.name}" for future, plan in submitted.items() if future.running()]
        listener.progress(len(plans) - len(pending), running)
        try:
            future = completed.get(timeout=0.25)
        except Empty:
            continue
        future.result()  # raise the script's exception now, and not when its case is complete
        pending.remove(future)
        case = submitted[future].case
        scripts = [script for script, plan in submitted.items() if plan.case is case]  # the broken script is first
        if pending.isdisjoint(scripts):
            result = judge_case(submitted[scripts[0]], [script.result() for script in scripts], runner.options.strict)
            result.elapsed = round(max(times[case.id], default=0.0) - min(times[case.id], default=0.0), 3)
            result.fix_diff = reported_diff(case)
            yield case, result
