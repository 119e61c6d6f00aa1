"""Puts each case's fix in place of its broken script, then the reverse, and fails if a reproduced case still passes.

A case passes only if each of its scripts does, so only the replaced script is run, and judged as the one it replaces.
"""

import contextlib
import dataclasses
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ddprepro.catalog.selection import all_cases
from ddprepro.process.machine import default_jobs
from ddprepro.reproduce.execution import Limits, Peers, execute
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.launch.warm import WarmServer
from ddprepro.reproduce.verdicts.judge import acceptable, judge_script

RANKS = 2


def swapped(plan: Plan, name: str) -> Plan:
    """The same file, started the same way, under the other's name."""
    return dataclasses.replace(plan, script=dataclasses.replace(plan.script, name=name))


def main() -> int:
    cases = all_cases()
    interpreter = inspect_interpreter(sys.executable, cases)
    plans = []
    for case in cases:
        broken, fixed = (Plan.of(case, s, interpreter, RANKS) for s in case.scripts[:2])
        runnable = not any(missing_requirement(case, p.script, interpreter, p.placement) for p in (broken, fixed))
        if runnable and all(acceptable(broken).values()):
            plans += [swapped(fixed, "broken"), swapped(broken, "fixed")]

    with tempfile.TemporaryDirectory() as logs, contextlib.closing(WarmServer(sys.executable, plans)) as server:

        def still_passes(plan: Plan) -> bool:
            limits = Limits(timeout=180, deadlock_after=2, stop=threading.Event())
            stem = Path(logs, plan.case.id, plan.script.name)
            verdict = judge_script(
                plan, execute(plan, stem, limits, Peers(), server if plan.can_start_warm else None)
            ).verdict
            print(
                f"{plan.case.id}, with its {plan.script.name} script replaced: {verdict.value if verdict else 'passed'}"
            )
            return not (verdict and verdict.fails)

        with ThreadPoolExecutor(default_jobs(RANKS)) as pool:
            survivors = sum(pool.map(still_passes, plans))
    print(f"{len(plans) // 2} cases, {len(plans)} swaps, {survivors} still passed")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
