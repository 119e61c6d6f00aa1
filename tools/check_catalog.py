"""Runs `ddprepro check` on every script of the catalog: `python -m tools.check_catalog [--python PATH] [CASE...]`.

It fails if `check` reports anything for a script that should succeed, misses a case tagged `forum`, or misses too many
of the other broken scripts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from ddprepro.catalog.selection import all_cases, named_cases
from ddprepro.process.machine import default_parallel_jobs
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter, locate_python
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.launch.ports import reserved_port
from ddprepro.reproduce.verdicts.judge import accepted_behaviours
from tools.measure import CLI

RANKS = 2
MAX_MISSED_FRACTION = 0.15


def ids_reported_by_check(plan: LaunchPlan) -> list[str]:
    """Run one script under `check`, and return the case id (or else the rule id) of each finding and advice."""
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        variables = {"PET_MASTER_PORT": str(port), "OMP_NUM_THREADS": "1", "TMPDIR": folder}
        if plan.case.record.rendezvous_env:
            variables["MASTER_PORT"] = str(port)
        command = [*CLI, "check", "--timeout=300", "--json=-", "--", "bash", "-c", plan.shell_command()]
        run = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, errors="replace")
    if not run.stdout:
        raise SystemExit(f"check wrote no report for {plan.case.id}/{plan.script.name}:\n{run.stderr[-2000:]}")
    report = json.loads(run.stdout)
    ids = [finding["case"] or finding["rule"] for finding in report["findings"] + report["advice"]]
    print(f"{plan.case.id}/{plan.script.name}: {ids}", flush=True)
    return ids


def must_fail(plan: LaunchPlan) -> bool:
    """Return True if this is a broken script, and its case says that it fails on this version of torch."""
    return all(accepted_behaviours(plan).values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()
    cases = named_cases(arguments.cases) or all_cases()
    interpreter = inspect_interpreter(locate_python(arguments.python), cases)
    plans = [LaunchPlan.for_script(case, script, interpreter, RANKS) for case in cases for script in case.scripts]
    plans = [plan for plan in plans if not missing_requirement(plan.case, plan.script, interpreter, plan.placement)]
    with ThreadPoolExecutor(default_parallel_jobs(RANKS)) as pool:
        results = list(zip(plans, pool.map(ids_reported_by_check, plans), strict=True))

    broken = [(plan.case, ids) for plan, ids in results if must_fail(plan)]
    missed = [case for case, ids in broken if case.id not in ids]
    false_alarms = [f"{plan.case.id}/{plan.script.name}" for plan, ids in results if ids and not must_fail(plan)]
    print(f"torch {interpreter.torch}: identified {len(broken) - len(missed)} of {len(broken)} broken scripts")
    print(f"missed: {', '.join(case.id for case in missed) or 'none'}")
    print(f"findings in {len(results) - len(broken)} scripts that should succeed: {', '.join(false_alarms) or 'none'}")
    too_many_missed = len(missed) > MAX_MISSED_FRACTION * sum("forum" not in case.record.tags for case, _ in broken)
    return int(bool(false_alarms) or too_many_missed or any("forum" in case.record.tags for case in missed))


if __name__ == "__main__":
    sys.exit(main())
