"""Tests that every case can fail: swaps its broken and fixed scripts, and fails if either swap still passes.

The fixed script is judged as if it were the broken one, and the broken script as if it were the fixed one. A case
passes only if all its scripts pass, so each swap needs to run only the replaced script.

Usage: `python -m tools.swap [CASE...]`. With no arguments, it tests every case.
"""

import contextlib
import dataclasses
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ddprepro.catalog.selection import all_cases, named_cases
from ddprepro.process.machine import default_parallel_jobs
from ddprepro.reproduce.execution import PeerNodes, ScriptLimits, execute_script
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.launch.warm_server import WarmServer, modules_to_import
from ddprepro.reproduce.verdicts.judge import accepted_behaviours, judge_script

RANKS = 2


def with_script_name(plan: LaunchPlan, name: str) -> LaunchPlan:
    """Return a plan that runs the same file in the same way, but is judged as the script called `name`."""
    return dataclasses.replace(plan, script=dataclasses.replace(plan.script, name=name))


def main() -> int:
    cases = named_cases(sys.argv[1:]) or all_cases()
    interpreter = inspect_interpreter(sys.executable, cases)
    plans = []
    for case in cases:
        broken, fixed = (LaunchPlan.for_script(case, script, interpreter, RANKS) for script in case.scripts[:2])
        runnable = not any(missing_requirement(case, p.script, interpreter, p.placement) for p in (broken, fixed))
        if runnable and all(accepted_behaviours(broken).values()):
            plans += [with_script_name(fixed, "broken"), with_script_name(broken, "fixed")]

    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.closing(WarmServer(sys.executable, modules_to_import(plans))) as server,
    ):

        def still_passes(plan: LaunchPlan) -> bool:
            limits = ScriptLimits(timeout=180, deadlock_after=2, stop=threading.Event())
            log_stem = Path(logs, plan.case.id, plan.script.name)
            execution = execute_script(plan, log_stem, limits, PeerNodes(), server if plan.can_start_warm else None)
            verdict = judge_script(plan, execution).verdict
            outcome = verdict.value if verdict else "passed"
            print(f"{plan.case.id}, with its {plan.script.name} script replaced: {outcome}")
            return not (verdict and verdict.fails)

        with ThreadPoolExecutor(default_parallel_jobs(RANKS)) as pool:
            passed_count = sum(pool.map(still_passes, plans))
    print(f"{len(plans) // 2} cases, {len(plans)} swaps, {passed_count} still passed")
    return int(passed_count > 0)


if __name__ == "__main__":
    sys.exit(main())
