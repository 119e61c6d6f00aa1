"""Measures the time and peak memory of a ddprepro command, for the benchmarks."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import psutil

CLI = [sys.executable, "-m", "ddprepro"]


@dataclass(frozen=True)
class Measurement:
    """The cost and the results of one `ddprepro run` or `run-all` command."""

    seconds: float
    peak_megabytes: float  # This counts only the ddprepro process, not its children.
    cases: dict[str, Any]  # The results from the JSON report, by case id.


def measure_run(*arguments: str) -> Measurement:
    with tempfile.NamedTemporaryFile("r") as report:
        started = time.monotonic()
        peak_bytes = 0
        process = psutil.Popen([*CLI, *arguments, "--json", report.name], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.05)
        seconds = time.monotonic() - started
        with open(report.name) as file:  # Open it again, because ddprepro replaces the file.
            return Measurement(seconds, peak_bytes / 1e6, {case["id"]: case for case in json.load(file)["cases"]})
