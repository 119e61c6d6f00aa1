"""Compares `ddprepro run-all` with a baseline: the same scripts, run one at a time with their normal launchers."""

import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from ddprepro.catalog.selection import BUILT_IN_CATALOG, all_cases
from tools.measure import CLI, Measurement, measure_run


def _script_seconds(run: Measurement, case_ids: list[str]) -> float:
    """Return the total run time of these cases' scripts, without the time spent waiting for the server or a core."""
    return sum(float(run.cases[case_id]["seconds"]) for case_id in case_ids)


def _print_time_by_launcher(run: Measurement) -> None:
    launchers = {(case.id, script.name): script.launcher for case in all_cases() for script in case.scripts}
    times: dict[str, list[float]] = defaultdict(list)
    for name, case in run.cases.items():
        for script in case["scripts"]:
            if script["start"]:
                times[f"{script['start']}, {launchers[name, script['name']]}"].append(script["seconds"])
    total_seconds = sum(map(sum, times.values()))
    for label, seconds in sorted(times.items()):
        print(f"  {label}: {len(seconds)} scripts, {sum(seconds) / total_seconds:.0%} of the time")


def compare_with_baseline() -> bool:
    """Print the speedup over the baseline, and return True if warm and cold starts give the same verdicts.

    `run-all` is timed both before and after the baseline, because the speed of a shared machine changes over time.
    """
    before = measure_run("run-all")
    baseline = measure_run("run-all", "--cold", "--jobs=1")
    warm = measure_run("run-all")
    # The baseline's time counts only its scripts, and not ddprepro's own work.
    baseline_seconds = _script_seconds(baseline, list(baseline.cases))
    scripts = sum(script["start"] is not None for case in baseline.cases.values() for script in case["scripts"])
    print(f"baseline: {scripts} scripts of {len(baseline.cases)} cases in {baseline_seconds:.0f} s")
    for run in (before, warm):
        speedup = baseline_seconds / run.seconds
        print(f"run-all: {run.seconds:.0f} s, {speedup:.1f} times as fast, {run.peak_megabytes:.0f} MB")
    _print_time_by_launcher(warm)

    torchrun_ids = [
        case.id
        for case in all_cases()
        if all(script.launcher == "torchrun" for script in case.scripts)
        and all(script["start"] == "warm" for script in warm.cases[case.id]["scripts"])
        and "hang" not in case.record.tags
    ]
    serial = measure_run("run", *torchrun_ids, "--jobs=1")
    cold_seconds = _script_seconds(baseline, torchrun_ids)
    warm_seconds = _script_seconds(serial, torchrun_ids)
    print(
        f"{len(torchrun_ids)} warm torchrun cases, one at a time: {warm_seconds:.1f} s against {cold_seconds:.0f} s, "
        f"{cold_seconds / warm_seconds:.0f} times as fast; {serial.seconds:.1f} s with start-up, "
        f"{cold_seconds / serial.seconds:.0f} times as fast"
    )
    # A script that fails after a warm start is run again cold, so equal verdicts could hide a disagreement.
    differing = {
        name
        for run in (before, warm, serial)
        for name, case in run.cases.items()
        if case["verdict"] != baseline.cases[name]["verdict"] or any(s["warm_disagreement"] for s in case["scripts"])
    }
    print(f"verdicts: {dict(Counter(case['verdict'] for case in baseline.cases.values()))}")
    print(f"cases that differ between warm and cold: {', '.join(sorted(differing)) or 'none'}")
    return not differing


def _run_copies(copies: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(copies):
            shutil.copytree(BUILT_IN_CATALOG / "unused_parameters", Path(folder, f"copy_{number}"))
        return measure_run("run-all", "--cases-dir", folder)


def measure_scaling() -> None:
    """Print how time and memory grow with the number of cases."""
    first = _run_copies(1)
    print(f"1 copy of a case: {first.seconds:.1f} s")
    for copies in (30, 300):
        run = _run_copies(copies)
        marginal = (run.seconds - first.seconds) / (copies - 1)
        print(f"{copies} copies: {run.seconds:.1f} s, {marginal:.2f} s per added copy, {run.peak_megabytes:.0f} MB")


def measure_startup() -> None:
    for command in ("--help", "list"):
        times = []
        for _ in range(7):
            started = time.monotonic()
            subprocess.run([*CLI, command], stdout=subprocess.DEVNULL, check=True)
            times.append(time.monotonic() - started)
        print(f"ddprepro {command}: {statistics.median(times):.2f} s")


def main() -> None:
    measure_startup()
    measure_scaling()
    if not compare_with_baseline():
        raise SystemExit(1)


if __name__ == "__main__":
    main()
