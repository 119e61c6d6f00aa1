"""Tests that --steps and --timeout leave files complete, and that a job cannot mistake --steps for a normal end."""

import gzip
import json
import sys
import zipfile

import psutil
import pytest
from builders import CLI, JOIN, TORCHRUN, is_alive, job, started, wait_until, with_time_to_start

from ddprepro import api

TRAINING = """\
import os, sys, threading, time, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.ones(8)).sum().backward()
    optimizer.step()
"""
SLOW_SAVE = """\
def save(path, chunks=8):
    with open(path, "wb", buffering=0) as file:
        for _ in range(chunks):
            time.sleep(0.5)
            file.write(bytes(100))
"""


def test_no_handler_of_the_script_or_its_shell_runs(check, tmp_path):
    source = """\
import atexit, signal
def note(name):
    open(f"ran-{name}", "w").close()
atexit.register(note, "atexit")
signal.signal(signal.SIGTERM, lambda *_: note("handler"))
try:
    while True:
        step()
except BaseException:
    note("except")
finally:
    note("finally")
"""
    line = 'trap "touch ran-trap" EXIT; ("$@" && touch ran-and || touch ran-or); touch ran-next'
    command = ["bash", "-c", line, "bash", *TORCHRUN, "--max_restarts=1", job(tmp_path, JOIN + TRAINING + source)]
    result = check(*command, flags=["--steps=2"])
    assert (result.returncode, list(tmp_path.glob("ran-*"))) == (0, []), result.stderr
    assert result.report["ending"] == "steps" and "Traceback" not in result.stderr


def test_saves_in_progress_are_finished(check, tmp_path):
    source = """\
import multiprocessing, subprocess
step()
multiprocessing.get_context("fork").Process(target=save, args=["by-process"], daemon=True).start()
threading.Thread(target=lambda: [save("first"), time.sleep(2), save("second")], daemon=True).start()
subprocess.Popen(["sh", "-c", "exec 3>by-shell; for i in 1 2 3 4 5 6 7 8; do sleep 0.5; printf %100s >&3; done"])
while True:
    step()
"""
    result = check(sys.executable, job(tmp_path, TRAINING + SLOW_SAVE + source), flags=["--steps=2"])
    assert (result.cases, result.report["ending"], result.report["left_open"]) == ([], "steps", [])
    assert [(tmp_path / name).stat().st_size for name in ("by-process", "first", "second", "by-shell")] == [800] * 4


@pytest.mark.parametrize("is_open_at_the_limit", [True, False])
def test_notice_names_the_file_that_delays_the_kill(tmp_path, is_open_at_the_limit):
    source = """\
def save():
    while not os.path.exists("may-open"):
        time.sleep(0.05)
    with open("last.pt", "wb", buffering=0) as file:
        opened.set()
        while not os.path.exists("may-close"):
            file.write(bytes(1))
            time.sleep(0.05)
step()
opened = threading.Event()
threading.Thread(target=save, daemon=True).start()
if os.path.exists("may-open"):
    opened.wait()
while True:
    step()
"""
    if is_open_at_the_limit:
        (tmp_path / "may-open").touch()
    command = [*CLI, "check", "--steps=2", "--", sys.executable, job(tmp_path, TRAINING + source)]
    with started(command, cwd=tmp_path) as harness:
        notices = (line for line in harness.stderr if line.startswith("ddprepro: The job has reached --steps."))
        if not is_open_at_the_limit:
            assert "any files that its threads or subprocesses are saving" in next(notices)
            (tmp_path / "may-open").touch()
        assert next(notices, "").endswith(f"it has written {tmp_path / 'last.pt'}.\n")
        (tmp_path / "may-close").touch()
        assert (list(notices), harness.wait(timeout=180)) == ([], 0)


def test_buffered_output_is_written_once_and_archives_are_valid(check, tmp_path):
    source = """\
import gzip, zipfile
def train(rank):
    unfinished = open("unfinished.bin", "wb")
    with open("loss.csv", "w") as csv, gzip.open("log.gz", "wt") as log, zipfile.ZipFile("all.zip", "w") as archive:
        for number, _ in enumerate(torch.utils.data.DataLoader(range(99), num_workers=1)):
            for file in (csv, log, sys.stdout):
                print(number, file=file)
            archive.writestr(str(number), "sample")
            step()
print("launched")
parent_log = open("parent.txt", "w")
parent_log.write("once\\n")
torch.multiprocessing.start_processes(train, start_method="fork")
"""
    command = ["sh", "-c", '"$@" | gzip > output.gz', "sh", sys.executable, job(tmp_path, TRAINING + source)]
    result = check(*command, flags=["--steps=3"], env={"PYTHONUNBUFFERED": ""})
    assert (result.cases, result.report["left_running"]) == ([], []), result.stderr
    assert [(tmp_path / name).read_text() for name in ("loss.csv", "parent.txt")] == ["0\n1\n2\n", "once\n"]
    unpacked = [gzip.decompress((tmp_path / name).read_bytes()) for name in ("log.gz", "output.gz")]
    assert unpacked == [b"0\n1\n2\n", b"launched\n0\n1\n2\n"]
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert archive.namelist() == ["0", "1", "2"]
    assert result.report["left_open"] == [str(tmp_path / "unfinished.bin")]
    assert "unfinished.bin" in result.stderr.rpartition("ddprepro check")[2]


def test_job_status_after_the_step_limit_is_that_of_sigkill(tmp_path):
    report = api.check([sys.executable, job(tmp_path, TRAINING + "while True: step()")], steps=1, cwd=tmp_path)
    assert (report.failed, report.returncode, report.job_status) == (False, None, 137)


def test_rank_that_outlives_ddprepro_does_not_block_forever(tmp_path):
    source = "print(os.getpid(), flush=True)\nopen('ready', 'w').close()\ninput()\nwhile True: step()"
    line = 'exec 3<&0; "$@" <&3 & while [ ! -e ready ]; do sleep 0.1; done'
    script = job(tmp_path, TRAINING + source)
    command = [*CLI, "check", "--steps=1", "--json=report.json", "--", "sh", "-c", line, "sh", sys.executable, script]
    with started(command, cwd=tmp_path, stdin=-1) as harness:
        rank = psutil.Process(int(harness.stdout.readline()))
        try:
            harness.wait(timeout=180)
            left_running = json.loads((tmp_path / "report.json").read_text())["left_running"]
            assert [process["pid"] for process in left_running] == [rank.pid]
            print(file=harness.stdin, flush=True)
            wait_until(lambda: not is_alive(rank))
        finally:
            if is_alive(rank):
                rank.kill()


def test_timeout_lets_a_save_finish(check, tmp_path):
    def run(seconds):
        chunks = 2 * (seconds + 3)  # The save ends 3 s after the time limit, at the earliest.
        source = f"import time\n{SLOW_SAVE}open('started', 'w').close()\nsave('last.pt', {chunks})\ntime.sleep(600)"
        return check(sys.executable, job(tmp_path, source), flags=[f"--timeout={seconds}"]), chunks

    result, chunks = with_time_to_start(run, 5, tmp_path / "started")
    assert (result.report["ending"], (tmp_path / "last.pt").stat().st_size) == ("timeout", 100 * chunks)


def test_copy_of_several_files_finishes_and_a_status_file_does_not_delay_the_kill(check, tmp_path):
    source = """\
import inspect, subprocess
def report_status():
    while True:
        with open("status.json", "w") as file:
            time.sleep(0.1)
            file.write("{}")
        time.sleep(0.2)
step()
subprocess.Popen([sys.executable, "-c", "import time\\n" + inspect.getsource(report_status) + "report_status()"])
subprocess.Popen("for name in a b c; do sleep 2; cp job.py $name.copy; done", shell=True)
while True:
    step()
"""
    result = check(sys.executable, job(tmp_path, TRAINING + source), flags=["--steps=2"])
    assert (result.cases, result.report["ending"], result.report["left_open"]) == ([], "steps", [])
    assert (len(list(tmp_path.glob("*.copy"))), (tmp_path / "status.json").read_text()) == (3, "{}")
