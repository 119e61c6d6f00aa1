"""What `check` costs: `python -m tools.benchmark_check [PART]...`, where `main` lists the parts."""

import compileall
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ddprepro.evidence.storage import read_recording
from tools.many_ranks import write_nodes
from tools.measure import CLI
from tools.turns import Run, take_turns

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
CHECK = [*CLI, "check", "--"]


def _torchrun(script: str, ranks: int, *arguments: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [*launcher, str(JOBS / script), *map(str, arguments)]


def _result(run: Run) -> tuple[str, float]:
    """The final weights, and the seconds in the training loop."""
    found = re.search(r"weights (\w+) after ([\d.]+) s", run.output)
    assert found, run.output
    return found[1], float(found[2])


def _compare(script: str, ranks: int, steps: int, times: int) -> None:
    (alone,) = take_turns([_torchrun(script, ranks, steps // 5)])
    step = _result(alone)[1] / (steps // 5)
    command = _torchrun(script, ranks, steps)
    # Each goes first in half of the pairs.
    pairs = [
        take_turns([command, CHECK + command]) if index % 2 else take_turns([CHECK + command, command])[::-1]
        for index in range(times)
    ]
    same = len({_result(run)[0] for pair in pairs for run in pair}) == 1
    without = [plain.cpu_seconds for plain, _ in pairs]
    added = [checked.cpu_seconds / plain.cpu_seconds - 1 for plain, checked in pairs]
    error = statistics.stdev(added) / times**0.5
    print(f"{script}: {steps} steps of {step * 1000:.2f} ms on {ranks} ranks; same weights: {same}")
    print(
        f"  {min(without):.1f} to {max(without):.1f} CPU seconds without; check adds {statistics.mean(added):+.2%}, "
        f"standard error {error:.2%} ({times} pairs, from {min(added):+.2%} to {max(added):+.2%})",
        flush=True,
    )


def training() -> None:
    _compare("resnet.py", ranks=2, steps=600, times=6)


def short_training() -> None:
    _compare("convnet.py", ranks=2, steps=3_000, times=12)


def quick_steps() -> None:
    # One rank, since two spend most of so short a step in waiting for each other, which hides the probe's share.
    _compare("quick_steps.py", ranks=1, steps=35_000, times=8)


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


def _microseconds_a_call(command: list[str]) -> float:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"([\d.]+) microseconds", output)[0])


def one_call() -> None:
    for backend, ranks, calls in ("fake", 1, 10_000), ("gloo", 2, 400):
        command = [*_torchrun("many_calls.py", ranks, calls), backend]
        pairs = [(_microseconds_a_call(command), _microseconds_a_call(CHECK + command)) for _ in range(5)]
        plain, added = statistics.median(pair[0] for pair in pairs), sorted(after - before for before, after in pairs)
        print(
            f"{backend}: a call takes {plain:.1f} µs of the main thread; check adds {statistics.median(added):.1f} µs"
        )
        print(f"  the median of {len(pairs)} pairs, from {added[0]:.1f} to {added[-1]:.1f}", flush=True)


def many_ranks() -> None:
    with tempfile.TemporaryDirectory() as folder:
        real = Path(folder, "real")
        hang = [*CLI, "check", "--record", str(real), "--", *_torchrun("late_hang.py", 2, 1_200)]
        subprocess.run(hang, capture_output=True)
        for ranks in (256, 512, 1024):
            nodes = write_nodes(read_recording(real), ranks, Path(folder, str(ranks)))
            started = time.monotonic()
            command = [*CLI, "check", *(f"--from={node}" for node in nodes)]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as analysis:
                assert analysis.stderr
                found = re.search(r"collective_skipped at \S+", analysis.stderr.read())
                megabytes = os.wait4(analysis.pid, 0)[2].ru_maxrss * 1024 / 1e6
            seconds, result = time.monotonic() - started, found[0] if found else "THE HANG WAS MISSED"
            print(f"{ranks} ranks on {len(nodes)} nodes: {seconds:.1f} s, {megabytes:.0f} MB; {result}", flush=True)


def main() -> None:
    # As pip does on installing. With PYTHONDONTWRITEBYTECODE, every process would compile a checkout's sources anew.
    compileall.compile_dir(ROOT / "ddprepro", quiet=1)
    parts = {part.__name__: part for part in (training, short_training, quick_steps, long_job, one_call, many_ranks)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
