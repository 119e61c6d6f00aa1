"""Runs the cases and the trials of `check`, `attach` and `compare` on this machine's GPUs, and stores the results.

`python -m tools.gpu_report` needs no installation and no network: only torch, the cases' modules and the harness's own
dependencies, uv aside. One call ends within ten minutes, and the next call continues with what is left.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

try:
    from ddprepro.catalog.case import Case
    from ddprepro.catalog.selection import all_cases, group_of
    from ddprepro.catalog.versions import release_of
    from ddprepro.errors import UsageError
    from ddprepro.reproduce.interpreters.inspection import Interpreter, inspect_interpreter
    from tools import device_trials
    from tools.generate_docs import store_measurements, store_trial, write_pages
except ModuleNotFoundError as absent:
    sys.exit(f"gpu-report: {sys.executable} lacks {absent.name}; docs/gpus.md says how to carry the dependencies")

_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
_DEFAULT_MINUTES = 6.0  # A run that starts just before this time still ends within ten minutes.
_MAX_SECONDS_PER_CASE = 200
_store_lock = threading.Lock()


@dataclass(frozen=True)
class Task:
    """One case in one setting, or one trial. `run` stores its result, and returns whether it passed and what it saw."""

    name: str
    run: Callable[[Path], tuple[bool, str]]


def settings(interpreter: Interpreter) -> dict[str, tuple[int, list[str]]]:
    """By name, the number of ranks and the GPUs to show them."""
    gpus = list(interpreter.gpus)
    allowed = {"nccl-1-rank": (1, gpus[:1])}
    if gpus[0] not in interpreter.exclusive_gpus:
        allowed["shared-2-ranks"] = (2, gpus[:1])
    if len(gpus) > 1:
        allowed["nccl-2-ranks"] = (2, gpus[:2])
    return allowed


def _run_case(case: Case, ranks: int, gpus: list[str], options: list[str], folder: Path) -> tuple[bool, str]:
    report = folder / "report.json"
    command = ["timeout", str(_MAX_SECONDS_PER_CASE), sys.executable, "-m", "ddprepro", "run", case.id, "--device=cuda"]
    command += [f"--gpus={ranks}", f"--json={report}", f"--log-dir={folder}", *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    with (folder / "output.log").open("w") as log:
        status = subprocess.run(command, cwd=device_trials.ROOT, env=environment, stdout=log, stderr=log).returncode
    if status not in (0, 1):
        raise UsageError(f"ddprepro run exited with status {status}")
    with _store_lock:
        store_measurements([str(report)])
        write_pages()
    return status == 0, json.loads(report.read_text())["cases"][0]["verdict"]


def _run_trial(trial: device_trials.Trial, machine: str, folder: Path) -> tuple[bool, str]:
    answer = device_trials.describe_report(device_trials.run_trial(trial, "cuda", _TORCHRUN, folder), trial)
    with _store_lock:
        store_trial(machine, trial.name, answer)
        write_pages()
    return answer == trial.answer, answer


def plan_tasks(interpreter: Interpreter, cases: list[Case], options: list[str]) -> list[Task]:
    """Return the forum cases, then the trials, then the other cases. The trials need two ranks."""

    def case_tasks(is_forum: bool) -> list[Task]:
        return [
            Task(f"{case.id} {name}", functools.partial(_run_case, case, ranks, gpus, options))
            for name, (ranks, gpus) in reversed(settings(interpreter).items())
            for case in cases
            if (group_of(case) == "forum") == is_forum
        ]

    gpu_names = list(interpreter.gpus.values())[:2]
    machine = f"{len(gpu_names)} x {gpu_names[0]}, torch {release_of(interpreter.torch)}"
    trials = device_trials.TRIALS if len(settings(interpreter)) > 1 else []
    trial_tasks = [Task(trial.name, functools.partial(_run_trial, trial, machine)) for trial in trials]
    return case_tasks(True) + trial_tasks + case_tasks(False)


def run_tasks(tasks: list[Task], folder: Path, jobs: int, seconds: float) -> list[bool | None]:
    """Run the tasks that have no result in the folder yet. Return whether each passed, or None if it is left to run."""
    deadline = time.monotonic() + seconds

    def run(task: Task) -> bool | None:
        own_folder = folder / task.name.replace(" ", "-")
        result = own_folder / "result.txt"
        if not result.exists():
            if time.monotonic() > deadline:
                return None
            own_folder.mkdir(parents=True, exist_ok=True)
            try:
                has_passed, answer = task.run(own_folder)
            except (UsageError, OSError) as error:
                print(f"error   {task.name}: {error}; see {own_folder}", flush=True)
                return False
            result.write_text(f"{'done  ' if has_passed else 'failed'}  {task.name}: {answer}\n")
            print(result.read_text(), end="", flush=True)
        return not result.read_text().startswith("failed")

    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(run, tasks))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to ddprepro run.", allow_abbrev=False
    )
    parser.add_argument("--jobs", "-j", type=int, default=1, help="how many cases and trials run at a time")
    parser.add_argument("--minutes", type=float, default=_DEFAULT_MINUTES, help="start nothing new after this time")
    parser.add_argument("--only", default="", help="run only the cases and trials whose names match this regex")
    arguments, options = parser.parse_known_args()
    cases = [case for case in all_cases() if case.record.device != "cpu"]
    interpreter = inspect_interpreter(sys.executable, cases)
    if not interpreter.gpus:
        raise UsageError(f"torch {interpreter.torch} has no working GPU: {interpreter.gpu_problem}")
    model = re.sub(r"\W+", "-", next(iter(interpreter.gpus.values()))).strip("-").lower()
    folder = device_trials.ROOT / "build" / "gpu-report" / f"{model}-{release_of(interpreter.torch)}"
    tasks = [task for task in plan_tasks(interpreter, cases, options) if re.search(arguments.only, task.name)]
    jobs = 1 if interpreter.exclusive_gpus else max(1, arguments.jobs)
    results = run_tasks(tasks, folder, jobs, 60 * arguments.minutes)
    print(
        f"{results.count(True)} ended without a failure, {results.count(False)} failed, "
        f"and {results.count(None)} are left to run."
    )
    print(f"The results are in docs/, and the logs are in {folder}.")
    print("Run this again to continue." if None in results else "To measure again, delete that folder.")
    return int(False in results)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        sys.exit(f"gpu-report: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
