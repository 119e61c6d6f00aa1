"""What `check` costs: `python -m tools.benchmark_check [training] [quick_steps] [long_job]`."""

import compileall
import contextlib
import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from tools.measure import CLI

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
CHECK = [*CLI, "check", "--"]


@dataclass(frozen=True)
class Run:
    cpu_seconds: float  # of every process, ddprepro's own included
    loop_seconds: float
    weights: str


def _torchrun(script: str, ranks: int, *arguments: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [*launcher, str(JOBS / script), *map(str, arguments)]


def _run(command: list[str]) -> Run:
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        assert job.stdout
        output, usage = job.stdout.read(), os.wait4(job.pid, 0)[2]
    found = re.search(r"weights (\w+) after ([\d.]+) s", output)
    assert found, output
    return Run(usage.ru_utime + usage.ru_stime, float(found[2]), found[1])


def _pair(command: list[str], core: int, checked_first: bool) -> tuple[Run, Run]:
    """Without `check` and with it. They share one core, so that every change in its speed falls on both."""
    with ThreadPoolExecutor(2, initializer=os.sched_setaffinity, initargs=(0, {core})) as pool:
        if checked_first:
            checked, plain = pool.map(_run, [CHECK + command, command])
        else:
            plain, checked = pool.map(_run, [command, CHECK + command])
    return plain, checked


def _compare(script: str, ranks: int, steps: int, rounds: int) -> None:
    step = _run(_torchrun(script, ranks, 1000)).loop_seconds / 1000
    command, cores = _torchrun(script, ranks, steps), sorted(os.sched_getaffinity(0))[:2]
    pairs: list[tuple[Run, Run]] = []
    with ThreadPoolExecutor(len(cores)) as pool:
        for index in range(rounds):
            pairs += pool.map(functools.partial(_pair, command, checked_first=index % 2 == 1), cores)
    same = len({run.weights for pair in pairs for run in pair}) == 1
    without = [plain.cpu_seconds for plain, _ in pairs]
    added = [checked.cpu_seconds / plain.cpu_seconds - 1 for plain, checked in pairs]
    error = statistics.stdev(added) / len(added) ** 0.5
    print(f"{script}: {steps} steps of {step * 1000:.2f} ms on {ranks} ranks; same weights: {same}")
    print(
        f"  {min(without):.1f} to {max(without):.1f} CPU seconds without; check adds {statistics.mean(added):+.2%}, "
        f"standard error {error:.2%} ({len(pairs)} pairs, from {min(added):+.2%} to {max(added):+.2%})",
        flush=True,
    )


def training() -> None:
    _compare("convnet.py", ranks=2, steps=3_000, rounds=4)


def quick_steps() -> None:
    # One rank, since two spend most of so short a step in waiting for each other, which hides the probe's share.
    _compare("quick_steps.py", ranks=1, steps=35_000, rounds=4)


def _peak_megabytes(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def long_job() -> None:
    steps, parameters = 300_000, 4_000
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = CHECK + _torchrun("long_job.py", 2, steps, parameters)
        harness = psutil.Popen(command, env=os.environ | {"TMPDIR": folder}, stderr=log)
        scratch = 0.0
        memory: dict[int, float] = {}
        while harness.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):
                for process in [harness, *harness.children()]:
                    memory[process.pid] = max(memory.get(process.pid, 0), _peak_megabytes(process.pid))
                scratch = max(scratch, sum(path.stat().st_blocks for path in Path(folder).glob("ddp*/*")) * 512 / 1e6)
            time.sleep(0.02)
        log.seek(0)
        found = re.search(r"parameters differ.*", log.read())
    print(f"long_job.py: {steps} steps, {parameters} parameters; {found[0] if found else 'THE DRIFT WAS MISSED'}")
    print(f"  scratch {scratch:.1f} MB; memory of ddprepro and its escort {sum(memory.values()):.0f} MB")


def main() -> None:
    # As pip does on installing. With PYTHONDONTWRITEBYTECODE, every process would compile a checkout's sources anew.
    compileall.compile_dir(ROOT / "ddprepro", quiet=1)
    parts = {"training": training, "quick_steps": quick_steps, "long_job": long_job}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
