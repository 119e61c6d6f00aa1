"""Helpers that write small cases and scripts for the tests, and that run ddprepro and other processes."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-m", "ddprepro"]
JOBS = ROOT / "tests" / "jobs"
# The jobs under `check` can run on another torch than the one beside ddprepro: see `make test-check`.
JOB_PYTHON = os.environ.get("JOB_PYTHON", sys.executable)
TORCHRUN = [JOB_PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
FORKED = [JOB_PYTHON, JOBS / "forked.py"]

KEY_ERROR = """
[[expect]]
kind = "error"
type = "KeyError"
message = "no such setting"
role = "launcher"
"""
RAISES = '{}["no such setting"]'

JOIN = """\
import os, signal, sys, time
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
# After this, a job's new tensors are on the stand-in device, unless it names another.
JOIN_ON_STAND_IN = JOIN.replace(
    'dist.init_process_group("gloo")',
    f'sys.path.append("{JOBS / "site-packages"}")\nimport stand_in_device\n'
    "dist.init_process_group(stand_in_device.BACKEND)\ntorch.set_default_device(stand_in_device.DEVICE)",
)
TRAIN = """\
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(2)).sum().backward()
optimizer.step()
del model
"""
FINISH = """\
dist.barrier()
time.sleep(0.05)
dist.destroy_process_group()
print(f"rank {rank} done")
"""
HEALTHY = JOIN + TRAIN + FINISH


def write_case(folder, broken=RAISES, fixed=HEALTHY, expect=KEY_ERROR, launcher="python", top="", **others):
    """Write a case folder. `launcher` starts the broken script. The fix runs under torchrun, with a fast warm start.

    `top` is extra text for the top level of case.toml, and `others` are the sources of more scripts, by name.
    """
    folder.mkdir(parents=True)
    record = f'title = "a test"\nlauncher = "torchrun"\ndevice = "cpu"\n{top}\n{expect}\n'
    (folder / "case.toml").write_text(f'{record}\n[scripts.broken]\nlauncher = "{launcher}"\n')
    for name, source in {"broken": broken, "fixed": fixed, **others}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return folder


def job(folder, source):
    """Write a script into the folder, and return its file name."""
    (folder / "job.py").write_text(source)
    return "job.py"


def cases_of(result):
    """Return the cases, by id, of the JSON report that a command printed."""
    assert result.returncode in (0, 1), result.stderr
    return {case["id"]: case for case in json.loads(result.stdout)["cases"]}


def script(case, name):
    """Return the result of one script from a case in a JSON report."""
    return next(result for result in case["scripts"] if result["name"] == name)


def assert_usage_error(result, *words):
    """Assert that a command exited with status 2, and printed one line that contains each of the words."""
    assert result.returncode == 2, result.stdout + result.stderr
    assert len(result.stderr.strip().splitlines()) == 1, result.stderr
    for word in words:
        assert word in result.stderr


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true in time"
        time.sleep(0.05)


def with_time_to_start(run, seconds, *markers):
    """Return `run(seconds)`, which runs a job with that time limit. The job must create the marker files.

    On a busy machine, the job may not create them before the limit. Only then is it run again, with twice the limit.
    """
    while True:
        latest_start = time.time() + seconds - 2  # The probe needs some time to take a stack snapshot.
        result = run(seconds)
        if all(marker.exists() and marker.stat().st_mtime < latest_start for marker in markers):
            return result
        assert seconds < 90, "the job did not start in time"
        seconds *= 2
        for marker in markers:
            marker.unlink(missing_ok=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def command_of(process):
    """Return the words of a process's command, or none if it has just exited."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@contextlib.contextmanager
def started(command, **options):
    """Start a process, and kill it at the end of the `with` block if it is still running."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(list(map(str, command)), **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def running(command, ranks=1, **options):
    """Start a job, wait until each rank has printed "ready", and yield the launcher and its descendants."""
    with started(command, **options) as launcher:
        assert [launcher.stdout.readline() for _ in range(ranks)] == ["ready\n"] * ranks
        parent = psutil.Process(launcher.pid)
        try:
            yield launcher, parent.children(recursive=True)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in parent.children(recursive=True):
                    process.kill()


# Root may read any file, unless it gives up these capabilities.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def run_as_a_user(*words, **options):
    """Run ddprepro so that the permissions of files apply to it."""
    if AS_A_USER and not can_run(" ".join([*AS_A_USER, "true"])):
        pytest.skip("root cannot give up its capabilities here")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.run([*AS_A_USER, *CLI, *map(str, words)], **streams | options)


def can_run(line):
    """Return True if a shell command succeeds. Use it to skip tests that need a privilege or a program."""
    return subprocess.run(line, shell=True, capture_output=True).returncode == 0


PY_SPY = os.path.join(os.path.dirname(sys.executable), "py-spy")


needs_ptrace = pytest.mark.usefixtures("ptrace")


def location_of(script, comment):
    """Return "FILE:LINE" for the line of a script that ends with this comment."""
    lines = Path(script).read_text().splitlines()
    return f"{script}:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))}"


def shell_command(*words):
    return shlex.join(map(str, words))
