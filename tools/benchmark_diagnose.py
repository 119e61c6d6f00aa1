"""Measure the time and peak memory of `ddprepro diagnose`, on a short log and on very large logs piped to it."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ddprepro.catalog.selection import all_cases

MEGABYTE = 10**6
MAX_SHORT_LOG_SECONDS = 0.5
MAX_LARGE_LOG_SECONDS = 60
MAX_MEMORY_MEGABYTES = 200
SHORT_LOG_RUNS = 9
EXPECTED_CASE = "unused_parameters"
LAUNCH = (
    "WARNING:torch.distributed.run: Setting OMP_NUM_THREADS environment variable for each process to be 1 in default "
)
FAILURE = (
    '[rank1]: Traceback (most recent call last):\n[rank1]:   File "train.py", line 31, in main\n'
    "[rank1]:     outputs = model(inputs)\n"
    "[rank1]: RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.\n"
)


@dataclass(frozen=True)
class Measurement:
    """The result of one run of diagnose."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    found_failure: bool


def training_lines() -> str:
    return "".join(
        f"[rank{step % 8}]: 2025-03-01 10:22:{step % 60:02} INFO epoch 3 step {step} \x1b[32mloss\x1b[0m"
        f" {1 / (step + 1):.5f} learning rate 0.0003 samples per second 812\n"
        for step in range(10_000)
    )


def other_failures() -> str:
    """Return the worst input for the prefilter, in which every block contains the messages of every other case."""
    signatures = [case.record.signature for case in all_cases() if case.id != EXPECTED_CASE]
    return "".join(f"{log}\n" for signature in signatures if signature for log in signature.must_match) * 50


def log_with_failure(filler: str, failure: str, size: int) -> Iterator[bytes]:
    """Yield a log that repeats the filler for about `size` bytes. Its last launch then ends with the failure."""
    block = filler.encode()
    for _ in range(0, size, len(block)):
        yield block
    yield f"{LAUNCH}{failure}".encode()


def measure(log: Iterable[bytes]) -> Measurement:
    command = [sys.executable, "-m", "ddprepro", "diagnose"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.writelines(log)
        process.stdin.close()
        output = process.stdout.read().decode()
        _, _, usage = os.wait4(process.pid, 0)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found_failure = output.startswith(f"{EXPECTED_CASE} (certain)")
    return Measurement(
        time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes / MEGABYTE, found_failure
    )


def print_result(name: str, result: Measurement, limit_seconds: float) -> bool:
    """Print one row of the table, and return True if the failure was found within the limits."""
    if not result.found_failure:
        remark = "failure not found"
    elif result.seconds >= limit_seconds or result.megabytes >= MAX_MEMORY_MEGABYTES:
        remark = "over the limit"
    else:
        remark = "ok"
    print(f"{name:40} {result.seconds:7.2f} {result.cpu_seconds:7.2f} {result.megabytes:7.0f}  {remark}", flush=True)
    return remark == "ok"


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the largest logs")
    largest = parser.parse_args(arguments).megabytes

    print(f"{'diagnose':40} {'wall s':>7} {'CPU s':>7} {'MB':>7}")
    runs = [measure([FAILURE.encode()]) for _ in range(SHORT_LOG_RUNS)]
    median = statistics.median_low(run.seconds for run in runs)
    typical = next(run for run in runs if run.seconds == median)
    passed = [print_result(f"short log, median of {SHORT_LOG_RUNS}", typical, MAX_SHORT_LOG_SECONDS)]
    shapes = {
        "training log": (training_lines(), "\n" + FAILURE),
        "one line": (training_lines().replace("\n", " "), FAILURE.replace("\n", " ")),
        "nothing but errors": (other_failures(), "\n" + FAILURE),
        "failed launches": (
            f"{LAUNCH}\n{training_lines()[:20_000]}\n{FAILURE}".replace("Expected", "No"),
            "\n" + FAILURE,
        ),
    }
    for name, (filler, failure) in shapes.items():
        for megabytes in (largest // 10, largest):
            result = measure(log_with_failure(filler, failure, megabytes * MEGABYTE))
            passed.append(print_result(f"{name}, {megabytes} MB", result, MAX_LARGE_LOG_SECONDS))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
