"""Reduces each project in tests/projects, checks the result with `run`, and prints a table of sizes and times.

Usage: `python -m tools.benchmark_reduce [PROJECT...]`. The GAN's error needs torch 2.11, which this builds if it must.
"""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from ddprepro import api
from ddprepro.reproduce.interpreters.environment_cache import use_environment

_PROJECTS = Path(__file__).resolve().parent.parent / "tests" / "projects"
_TORCH_VERSIONS = {"gan_double_forward": "2.11.0"}
_RUNS_OF_THE_RESULT = 3


def _row(name: str, arguments: list[str], python: str) -> str:
    """A cold trial is taken to cost what the reduced script does cold, which is the least that one could cost."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, name)
        report = api.reduce([python, *arguments], out=out, cwd=_PROJECTS / name)
        cases = [api.run(out, python=python, cold=True).cases[0] for _ in range(_RUNS_OF_THE_RESULT)]
    cold_seconds = statistics.median(case.seconds for case in cases)
    cells = [
        name,
        f"{report.original_lines} to {report.lines}",
        ", ".join(sorted({case.verdict.value for case in cases})),
        f"{report.seconds:.0f} s",
        report.trials,
        f"{report.seconds_per_trial:.2f} s",
        f"{cold_seconds:.1f} s",
        f"{cold_seconds / (report.seconds_per_trial or cold_seconds):.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    commands = json.loads((_PROJECTS / "commands.json").read_text())
    print("| project | lines | verdict of `run` | time | trials | a trial | a cold start | ratio |")
    print("|---" * 8 + "|")
    for name in sys.argv[1:] or commands:
        version = _TORCH_VERSIONS.get(name)
        with use_environment(version, print) if version else contextlib.nullcontext(sys.executable) as python:
            print(_row(name, commands[name][1:], python), flush=True)


if __name__ == "__main__":
    main()
