"""When `check` ends a job, and what it reports of one that ends in some other way."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from builders import CLI, JOIN, TORCHRUN, is_alive, job, started, wait_until

DEADLOCK = "dist.recv(torch.ones(1), 1 - rank)"
HOUSEKEEPING = """\
from concurrent.futures import ThreadPoolExecutor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
bar, writer, pool = tqdm(total=1), SummaryWriter(), ThreadPoolExecutor()
pool.submit(int).result()
batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
next(batches)
"""
SLEEPS = "import time; print('ready', flush=True); time.sleep(600)"


def test_idle_housekeeping_threads_do_not_spoil_a_proof(check, tmp_path):
    result = check(*TORCHRUN, job(tmp_path, JOIN + HOUSEKEEPING + DEADLOCK), flags=["--timeout=300"])
    assert (result.cases, result.report["ending"], result.report["left_running"]) == ([None], "deadlock", [])
    assert "ranks 0-1 in recv at job.py:13" in result.stderr
    assert "deadlock among ranks 0-1" in result.report["checked"]


def test_a_deadlock_can_be_reported_and_left(tmp_path):
    command = [
        *CLI,
        "check",
        "--on-deadlock=report",
        "--json=report.json",
        "--",
        *TORCHRUN,
        job(tmp_path, JOIN + DEADLOCK),
    ]
    with started(command, cwd=tmp_path) as harness:
        assert any("the job is left running" in line for line in harness.stderr)
        assert harness.stderr.readline().startswith("  ranks 0-1 in recv at job.py:6")
        time.sleep(3)
        harness.terminate()
        assert "ending the job" not in harness.stderr.read()
        assert harness.wait() == 130
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert finding["message"] == "every rank waits for another"


def test_an_error_in_the_handler_of_an_interruption_is_a_finding():
    code = f"import signal; signal.signal(15, lambda *_: open('no/such/checkpoint', 'w')); {SLEEPS}"
    with started([*CLI, "check", "--", sys.executable, "-c", code]) as harness:
        assert harness.stdout.readline() == "ready\n"
        harness.terminate()
        assert "1 finding (interrupted; the command ended with exit status 1)" in harness.stderr.read()


def test_a_signal_counts_though_the_command_dies_of_it_before_ddprepro_has_a_turn():
    late = "wait = signal.sigwaitinfo; signal.sigwaitinfo = lambda signals: time.sleep(2) or wait(signals)"
    cli = [sys.executable, "-c", f"import signal, time; {late}; from ddprepro.cli import main; main()"]
    with started([*cli, "check", "--", "sh", "-c", "echo ready; exec sleep 600"], start_new_session=True) as harness:
        assert harness.stdout.readline() == "ready\n"
        os.killpg(harness.pid, signal.SIGTERM)
        assert "nothing checked (interrupted; the command ended with SIGTERM)" in harness.stderr.read()
        assert harness.wait() == 130


def test_a_caller_in_the_foreground_may_have_threads_that_block_no_signal():
    thread = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    call = "print(api.check(['true'], foreground=True).ending)"
    code = f"import threading, time; from ddprepro import api; {thread}; {call}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "exit\n")


def test_a_job_that_torchrun_restarted_has_recovered(check, tmp_path):
    source = "import os, sys\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os.environ['RANK'] == '1')"
    result = check(*TORCHRUN, "--max-restarts=1", job(tmp_path, source))
    assert result.cases == []
    assert result.report["recovered_from"] == ["rank 1 ended with exit status 1, no exception"]
    assert "Recovered: torchrun restarted the job" in result.stderr


def test_a_failure_that_a_shell_passes_over_is_no_recovery(check, tmp_path):
    line = f"RANK=0 LOCAL_RANK=0; export RANK LOCAL_RANK; {sys.executable} -c '1 / 0'; {sys.executable} -c pass"
    result = check("env", "TORCHELASTIC_RESTART_COUNT=0", "sh", "-c", line)
    assert (result.cases, result.report["recovered_from"]) == ([None], [])


def test_a_time_limit_leaves_the_workers_to_the_command(check, tmp_path):
    line = "sleep 600 & trap 'sleep 1; kill -0 $! && echo $! > saved; exit' TERM; wait"
    assert check("sh", "-c", line, flags=["--timeout=2"]).report["ending"] == "timeout"
    assert not psutil.pid_exists(int((tmp_path / "saved").read_text()))


def test_sigkill_forces_the_whole_job_to_end(tmp_path):
    code = "import os, signal\nsignal.signal(15, signal.SIG_IGN)\nif os.fork(): os.wait()\nos.setsid()\n" + SLEEPS
    with started(
        [*CLI, "check", "--", sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as harness:
        assert harness.stdout.readline() == "ready\n"
        family = psutil.Process(harness.pid).children(recursive=True)
        harness.kill()
        wait_until(lambda: not any(map(is_alive, family)))
    assert (len(family), list(tmp_path.iterdir())) == (3, [])


def test_ddprepro_stops_and_goes_on_with_the_command():
    with started([*CLI, "check", "--job-status", "--", sys.executable, "-c", SLEEPS]) as harness:
        assert harness.stdout.readline() == "ready\n"
        process = psutil.Process(harness.pid)
        command = process.children(recursive=True)[-1]
        command.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        command.kill()
        assert harness.wait(timeout=180) == 128 + signal.SIGKILL


@pytest.mark.parametrize(("handler", "status"), [("lambda *_: exit()", 0), ("signal.SIG_DFL", 130)])
def test_sighup_interrupts_only_a_job_that_it_ends(handler, status):
    code = f"import signal; signal.signal(signal.SIGHUP, {handler}); {SLEEPS}"
    with started([*CLI, "check", "--", sys.executable, "-c", code]) as harness:
        assert harness.stdout.readline() == "ready\n"
        harness.send_signal(signal.SIGHUP)
        assert harness.wait() == status


@pytest.mark.parametrize("redirection", ["2>&1 | true", "2>&-", "2>/dev/full"])
def test_json_is_written_whatever_became_of_standard_error(tmp_path, redirection):
    line = f'"$@" check --json report.json -- sleep 1 {redirection}; exit ${{PIPESTATUS[0]}}'
    assert subprocess.run(["bash", "-c", line, "bash", *CLI], cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "report.json").read_text())["returncode"] == 0


@pytest.mark.parametrize("redirection", ["2>>log", "2>&1 | cat", "2>/dev/null"])
def test_a_failure_that_is_only_printed_is_read_wherever_it_goes(tmp_path, redirection):
    (tmp_path / "log").write_text("an earlier run\n")
    line = f"\"$@\" check --json report.json -- sh -c 'echo the reason >&2; exit 3' {redirection}"
    subprocess.run(["bash", "-c", line, "bash", *CLI], cwd=tmp_path, capture_output=True)
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["evidence"][1:] == ["stderr: the reason"]
