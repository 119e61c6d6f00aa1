"""Tests of when `check` kills a job, and of what it reports when a job ends in another way."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from builders import CLI, JOIN, TORCHRUN, is_alive, job, started, wait_until, with_time_to_start
from rule_tools import numbers_after, ranks_in

DEADLOCK = "dist.recv(torch.ones(1), 1 - rank)"
IDLE_THREADS = """\
from concurrent.futures import ThreadPoolExecutor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
bar, writer, pool = tqdm(total=1), SummaryWriter(), ThreadPoolExecutor()
pool.submit(int).result()
batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
next(batches)
"""
SLEEP_WHEN_READY = "import time; print('ready', flush=True); time.sleep(600)"


def shows_both_ranks_in_recv(line, location):
    return ranks_in(line) == {0, 1} and "recv" in line and location in line


def test_deadlock_is_proved_despite_idle_library_threads(check, tmp_path):
    result = check(*TORCHRUN, job(tmp_path, JOIN + IDLE_THREADS + DEADLOCK), flags=["--timeout=300"])
    assert (result.cases, result.report["ending"], result.report["left_running"]) == ([None], "deadlock", [])
    assert any(shows_both_ranks_in_recv(line, "job.py:13") for line in result.report["findings"][0]["evidence"])
    assert any("deadlock" in line.lower() and ranks_in(line) == {0, 1} for line in result.report["checked"])


def test_on_deadlock_report_leaves_the_job_running(tmp_path):
    script = job(tmp_path, JOIN + DEADLOCK)
    command = [*CLI, "check", "--on-deadlock=report", "--json=report.json", "--", *TORCHRUN, script]
    with started(command, cwd=tmp_path) as harness:
        assert any(line.startswith("ddprepro: Deadlock") for line in harness.stderr)
        assert shows_both_ranks_in_recv(harness.stderr.readline(), "job.py:6")
        time.sleep(3)
        harness.terminate()
        assert "--on-deadlock" in harness.stderr.read()
        assert harness.wait() == 130
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["ending"], [finding["rule"] for finding in report["findings"]]) == ("interrupted", ["deadlock"])


def test_exception_in_a_sigterm_handler_is_a_finding(tmp_path):
    code = f"import signal; signal.signal(15, lambda *_: open('no/such/checkpoint', 'w')); {SLEEP_WHEN_READY}"
    with started([*CLI, "check", "--json", tmp_path / "report.json", "--", sys.executable, "-c", code]) as harness:
        assert harness.stdout.readline() == "ready\n"
        harness.terminate()
        harness.communicate()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["ending"], report["returncode"], len(report["findings"])) == ("interrupted", 1, 1)


def test_signal_is_recorded_even_if_the_command_dies_before_ddprepro_handles_it(tmp_path):
    delay = "wait = signal.sigwaitinfo; signal.sigwaitinfo = lambda signals: time.sleep(2) or wait(signals)"
    cli = [sys.executable, "-c", f"import signal, time; {delay}; from ddprepro.cli import main; main()"]
    command = [*cli, "check", "--json=report.json", "--", "sh", "-c", "echo ready; exec sleep 600"]
    with started(command, cwd=tmp_path, start_new_session=True) as harness:
        assert harness.stdout.readline() == "ready\n"
        os.killpg(harness.pid, signal.SIGTERM)
        assert harness.wait() == 130
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["ending"], report["returncode"]) == ("interrupted", -signal.SIGTERM)
    assert (report["findings"], report["checked"]) == ([], [])


def test_foreground_caller_may_have_threads_that_do_not_block_signals():
    thread = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    call = "print(api.check(['true'], foreground=True).ending)"
    code = f"import threading, time; from ddprepro import api; {thread}; {call}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "exit\n")


def test_job_that_torchrun_restarted_is_reported_as_recovered(check, tmp_path):
    source = "import os, sys\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os.environ['RANK'] == '1')"
    result = check(*TORCHRUN, "--max-restarts=1", job(tmp_path, source))
    assert result.cases == []
    (failure,) = result.report["recovered_from"]
    assert (ranks_in(failure), numbers_after("status", failure)) == ({1}, {1})
    assert "restarted" in result.stderr


def test_failure_that_a_shell_ignores_is_not_a_recovery(check, tmp_path):
    line = f"RANK=0 LOCAL_RANK=0; export RANK LOCAL_RANK; {sys.executable} -c '1 / 0'; {sys.executable} -c pass"
    result = check("env", "TORCHELASTIC_RESTART_COUNT=0", "sh", "-c", line)
    assert (result.cases, result.report["recovered_from"]) == ([None], [])


def test_timeout_signals_a_child_only_after_its_parent_has_exited(check, tmp_path):
    line = "sleep 600 & trap 'sleep 1; kill -0 $! && echo $! > saved; exit' TERM; : > started; wait"
    result = with_time_to_start(
        lambda seconds: check("sh", "-c", line, flags=[f"--timeout={seconds}"]), 5, tmp_path / "started"
    )
    assert result.report["ending"] == "timeout"
    assert not psutil.pid_exists(int((tmp_path / "saved").read_text()))


def test_sigkill_of_ddprepro_kills_the_whole_job(tmp_path):
    code = (
        "import os, signal\nsignal.signal(15, signal.SIG_IGN)\nif os.fork(): os.wait()\nos.setsid()\n"
        + SLEEP_WHEN_READY
    )
    with started(
        [*CLI, "check", "--", sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as harness:
        assert harness.stdout.readline() == "ready\n"
        descendants = psutil.Process(harness.pid).children(recursive=True)
        harness.kill()
        wait_until(lambda: not any(map(is_alive, descendants)))
    assert (len(descendants), list(tmp_path.iterdir())) == (3, [])


def test_ddprepro_is_suspended_and_resumed_with_the_command():
    with started([*CLI, "check", "--job-status", "--", sys.executable, "-c", SLEEP_WHEN_READY]) as harness:
        assert harness.stdout.readline() == "ready\n"
        process = psutil.Process(harness.pid)
        command = process.children(recursive=True)[-1]
        command.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        command.kill()
        assert harness.wait(timeout=180) == 128 + signal.SIGKILL


@pytest.mark.parametrize(("handler", "status"), [("lambda *_: exit()", 0), ("signal.SIG_DFL", 130)])
def test_sighup_counts_as_an_interruption_only_if_the_job_fails(handler, status):
    code = f"import signal; signal.signal(signal.SIGHUP, {handler}); {SLEEP_WHEN_READY}"
    with started([*CLI, "check", "--", sys.executable, "-c", code]) as harness:
        assert harness.stdout.readline() == "ready\n"
        harness.send_signal(signal.SIGHUP)
        assert harness.wait() == status


@pytest.mark.parametrize("redirection", ["2>&1 | true", "2>&-", "2>/dev/full"])
def test_json_is_written_even_if_stderr_cannot_be_written(tmp_path, redirection):
    line = f'"$@" check --json report.json -- sleep 1 {redirection}; exit ${{PIPESTATUS[0]}}'
    assert subprocess.run(["bash", "-c", line, "bash", *CLI], cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "report.json").read_text())["returncode"] == 0


@pytest.mark.parametrize("redirection", ["2>>log", "2>&1 | cat", "2>/dev/null"])
def test_printed_failure_is_captured_for_any_destination_of_stderr(tmp_path, redirection):
    (tmp_path / "log").write_text("an earlier run\n")
    line = f"\"$@\" check --json report.json -- sh -c 'echo the reason >&2; exit 3' {redirection}"
    subprocess.run(["bash", "-c", line, "bash", *CLI], cwd=tmp_path, capture_output=True)
    (quoted,) = json.loads((tmp_path / "report.json").read_text())["findings"][0]["evidence"][1:]
    assert quoted.endswith(": the reason") and "an earlier run" not in quoted
