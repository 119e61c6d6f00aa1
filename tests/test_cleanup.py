"""Tests that no process started by `run` survives, however the run ends."""

import json
import os
import signal

import psutil
import pytest
from builders import CLI, KEY_ERROR, cases_of, is_alive, script, started, wait_until, with_time_to_start, write_case

# This script starts a DataLoader worker, and a grandchild that detaches, clears its environment and ignores SIGTERM.
HARD_TO_KILL = """
import os, signal, subprocess, time
import torch

def write_pid(pid):
    open(os.path.join({pids!r}, str(pid)), "w").close()

loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
write_pid(loader._workers[0].pid)
daemon = "trap '' TERM; sleep 600 >/dev/null 2>&1 & echo $!"
write_pid(int(subprocess.check_output(["sh", "-c", daemon], env={{}}, start_new_session=True)))
write_pid(os.getpid())
signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(600)
"""


def hard_to_kill_case(tmp_path, launcher):
    (tmp_path / "pids").mkdir()
    broken = HARD_TO_KILL.format(pids=str(tmp_path / "pids"))
    return write_case(tmp_path / "hard_to_kill", broken=broken, launcher=launcher, expect=KEY_ERROR)


@pytest.mark.parametrize(
    ("signum", "launcher", "flags"),
    [
        (signal.SIGINT, "notebook", []),
        (signal.SIGTERM, "python", []),
        (signal.SIGKILL, "python", []),
        (signal.SIGKILL, "torchrun", ["--cold"]),
    ],
)
def test_a_signal_leaves_no_process(tmp_path, signum, launcher, flags):
    # The longest case runs first. Two notebook scripts, which are skipped, make the quick case look longer.
    skipped_scripts = "".join(
        f"[scripts.{name}]\nlauncher = 'notebook'\nrequires.torch = '<1'\n" for name in ("control_a", "control_b")
    )
    quick = write_case(tmp_path / "quick", expect=KEY_ERROR + skipped_scripts, control_a="", control_b="")
    report = tmp_path / "report.json"
    command = [
        *CLI,
        "run",
        hard_to_kill_case(tmp_path, launcher),
        quick,
        "--gpus=1",
        "--jobs=1",
        "--json",
        report,
        *flags,
    ]
    with started(command, start_new_session=True) as harness:
        wait_until(lambda: len(os.listdir(tmp_path / "pids")) == 3)
        descendants = psutil.Process(harness.pid).children(recursive=True)
        assert set(map(int, os.listdir(tmp_path / "pids"))) < {process.pid for process in descendants}
        if signum == signal.SIGINT:
            os.killpg(harness.pid, signum)
        else:
            harness.send_signal(signum)
        _, stderr = harness.communicate()
    if signum == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, descendants)), seconds=30)
        return
    assert (harness.returncode, "Traceback" in stderr) == (130, False)
    assert not any(is_alive(process) for process in descendants if str(process.pid) in os.listdir(tmp_path / "pids"))
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=30)
    stored = json.loads(report.read_text())
    assert stored["interrupted"]
    assert [(case["id"], case["verdict"]) for case in stored["cases"]] == [("quick", "reproduced")]


def test_a_timeout_is_a_wrong_failure_and_leaves_no_process(ddprepro, tmp_path):
    broken = f"""
        import pathlib, subprocess, time
        detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(detached.pid))
        time.sleep(600)
    """
    case = write_case(tmp_path / "sleeper", broken=broken, expect=KEY_ERROR + "[scripts.fixed.requires]\ntorch = '<1'")
    run = with_time_to_start(
        lambda seconds: ddprepro("run", case, f"--timeout={seconds}", "--cold", "--json", "-"), 10, tmp_path / "pid"
    )
    result = cases_of(run)["sleeper"]
    assert result["verdict"] == "wrong_failure"
    assert "timed out" in script(result, "broken")["seen"]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
