"""Measures the overhead of `ddprepro check`.

Usage: `python -m tools.benchmark_check [BENCHMARK]...`. `main` lists the benchmarks; by default all of them run.
"""

import compileall
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from ddprepro.evidence.storage import read_recording
from tools.cpu_time import CommandResult, run_in_turns
from tools.measure import CLI
from tools.synthetic_recordings import write_nodes

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
CHECK = [*CLI, "check", "--"]


def torchrun(script: str, ranks: int, *arguments: object) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [*launcher, str(JOBS / script), *map(str, arguments)]


def _weights_and_seconds(run: CommandResult) -> tuple[str, float]:
    """Return the checksum of the final weights and the seconds in the training loop, from the job's output."""
    matches = sorted(re.findall(r"weights (\w+) after ([\d.]+) s", run.output))
    assert matches, run.output
    return " ".join(checksum for checksum, _ in matches), float(matches[0][1])


def _describe_findings(report: Path) -> str:
    findings = json.loads(report.read_text())["findings"]
    return "; ".join(f"{finding['rule']}: {finding['message']}" for finding in findings) or "THE BUG WAS NOT FOUND"


def _measure_overhead(name: str, command_for: Callable[[int], list[str]], steps: int, times: int) -> None:
    """Run a job with and without `check`, `times` times each, and print how much CPU time `check` adds."""
    (short_run,) = run_in_turns([command_for(steps // 5)])
    step_seconds = _weights_and_seconds(short_run)[1] / (steps // 5)
    command = command_for(steps)
    # Each of the two commands starts first in half of the pairs.
    pairs = [
        run_in_turns([command, CHECK + command]) if index % 2 else run_in_turns([CHECK + command, command])[::-1]
        for index in range(times)
    ]
    same_weights = len({_weights_and_seconds(run)[0] for pair in pairs for run in pair}) == 1
    baseline = [plain.cpu_seconds for plain, _ in pairs]
    added = [checked.cpu_seconds / plain.cpu_seconds - 1 for plain, checked in pairs]
    standard_error = statistics.stdev(added) / times**0.5
    print(f"{name}: {steps} steps of {step_seconds * 1000:.2f} ms; same weights: {same_weights}")
    print(
        f"  {min(baseline):.1f} to {max(baseline):.1f} CPU seconds without check; "
        f"check adds {statistics.mean(added):+.2%}, standard error {standard_error:.2%} "
        f"({times} pairs, from {min(added):+.2%} to {max(added):+.2%})",
        flush=True,
    )


def training() -> None:
    _measure_overhead("ResNet-18 on two ranks", partial(torchrun, "resnet.py", 2), steps=600, times=6)


def short_training() -> None:
    _measure_overhead("a small network on two ranks", partial(torchrun, "convnet.py", 2), steps=3_000, times=12)


def quick_steps() -> None:
    """Measure a job with very short steps, on one rank.

    Two ranks would spend most of each step waiting for each other, which would hide the cost of the probe.
    """
    _measure_overhead("one layer on one rank", partial(torchrun, "quick_steps.py", 1), steps=35_000, times=8)


def _sharded_job(layout: str, steps: int) -> list[str]:
    return ["env", f"STEPS={steps}", *torchrun("sharded.py", 2, layout)]


def sharded_steps() -> None:
    """Measure a sharded model of four small layers, on two ranks."""
    for layout in ("fsdp", "hsdp", "tp", "pipeline"):
        _measure_overhead(f"{layout} on two ranks", partial(_sharded_job, layout), steps=3_000, times=2)


def peak_megabytes(pid: int) -> float:
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def long_job() -> None:
    """Measure memory and temporary disk space on a long job whose replicas diverge near the end."""
    steps = 300_000
    parameters = 4_000
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [*CLI, "check", f"--json={report}", "--", *torchrun("long_job.py", 2, steps, parameters)]
        harness = psutil.Popen(command, env=os.environ | {"TMPDIR": folder}, stderr=subprocess.DEVNULL)
        disk_megabytes = 0.0
        memory: dict[int, float] = {}
        while harness.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):
                for process in [harness, *harness.children()]:
                    memory[process.pid] = max(memory.get(process.pid, 0), peak_megabytes(process.pid))
                blocks = sum(path.stat().st_blocks for path in Path(folder).glob("ddp*/*"))
                disk_megabytes = max(disk_megabytes, blocks * 512 / 1e6)
            time.sleep(0.02)
        print(f"long_job.py: {steps} steps, {parameters} parameters; {_describe_findings(report)}")
    print(f"  temporary files: {disk_megabytes:.1f} MB")
    print(f"  memory of ddprepro and its command supervisor: {sum(memory.values()):.0f} MB")


def _microseconds_per_collective(command: list[str]) -> float:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"([\d.]+) microseconds", output)[0])


def one_call() -> None:
    """Measure the time that `check` adds to a single collective."""
    for backend, ranks, calls in ("fake", 1, 10_000), ("gloo", 2, 400):
        command = [*torchrun("many_calls.py", ranks, calls), backend]
        pairs = [
            (_microseconds_per_collective(command), _microseconds_per_collective(CHECK + command)) for _ in range(5)
        ]
        plain = statistics.median(before for before, _ in pairs)
        added = sorted(after - before for before, after in pairs)
        print(f"{backend}: a collective takes {plain:.1f} µs on the main thread")
        print(
            f"  check adds {statistics.median(added):.1f} µs "
            f"(median of {len(pairs)} pairs, from {added[0]:.1f} to {added[-1]:.1f})",
            flush=True,
        )


def many_ranks() -> None:
    """Measure the time and memory that `check --from` needs to analyze a hang of hundreds of ranks."""
    with tempfile.TemporaryDirectory() as folder:
        real = Path(folder, "real")
        hang = [*CLI, "check", "--record", str(real), "--", *torchrun("late_hang.py", 2, 1_200)]
        subprocess.run(hang, capture_output=True)
        for ranks in (256, 512, 1024):
            nodes = write_nodes(read_recording(real), ranks, Path(folder, str(ranks)))
            started = time.monotonic()
            report = Path(folder, f"{ranks}.json")
            command = [*CLI, "check", f"--json={report}", *(f"--from={node}" for node in nodes)]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as analysis:
                megabytes = os.wait4(analysis.pid, 0)[2].ru_maxrss * 1024 / 1e6
            seconds = time.monotonic() - started
            result = _describe_findings(report)
            print(f"{ranks} ranks on {len(nodes)} nodes: {seconds:.1f} s, {megabytes:.0f} MB; {result}", flush=True)


def main() -> None:
    # Compile first, as pip does. With PYTHONDONTWRITEBYTECODE, every process would otherwise compile the sources.
    compileall.compile_dir(ROOT / "ddprepro", quiet=1)
    functions = (training, short_training, quick_steps, sharded_steps, long_job, one_call, many_ranks)
    benchmarks = {function.__name__: function for function in functions}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
