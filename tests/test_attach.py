"""Tests of `attach` on real jobs that were started without ddprepro."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from builders import (
    CLI,
    FORKED,
    JOIN,
    PY_SPY,
    TORCHRUN,
    assert_usage_error,
    can_run,
    is_alive,
    job,
    needs_ptrace,
    running,
    started,
    wait_until,
)
from rule_tools import ranks_in

from ddprepro import api
from ddprepro.reproduce.launch.ports import reserved_port

READY = "dist.barrier()\nos.write(1, b'ready\\n')\n"
ONLY_RANK_0_REDUCES = """\
if rank == 0:
    dist.all_reduce(torch.ones(1))
dist.barrier()
"""


@needs_ptrace
def test_launcher_pid_rank_pid_and_py_spy_text_give_the_same_finding(ddprepro, tmp_path):
    with running([*TORCHRUN, job(tmp_path, JOIN + READY + ONLY_RANK_0_REDUCES)], 2, cwd=tmp_path) as (launcher, ranks):
        result = ddprepro("attach", launcher.pid, "--json=-", "--record", tmp_path / "kept")
        from_a_rank = api.attach(ranks[-1].pid)
        text = subprocess.run(
            [PY_SPY, "dump", "--subprocesses", "--pid", str(launcher.pid)], capture_output=True
        ).stdout
        assert all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks)
    report = json.loads(result.stdout)
    (finding,) = report["findings"]
    assert (result.returncode, report["stuck"]) == (1, True)
    assert [ranks_in(check) for check in report["checked"]] == [{0, 1}]
    assert (finding["case"], finding["location"]) == ("rank0_only_collective", "job.py:9")
    assert from_a_rank.findings == api.check_recordings(tmp_path / "kept").findings
    pasted = ddprepro("diagnose", "--json=-", input=text.decode(), cwd=tmp_path)
    assert json.loads(pasted.stdout)["findings"][0]["evidence"] == finding["evidence"]


@needs_ptrace
def test_blocked_dataloader_worker_is_located_and_the_job_can_still_finish(tmp_path):
    source = """\
def collate(batch):
    os.write(1, b"ready\\n")
    while rank and not os.path.exists("go"):
        time.sleep(0.01)
    return batch
for _ in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"):
    dist.barrier()
"""
    with running([*FORKED, job(tmp_path, JOIN + source)], 2, cwd=tmp_path) as (launcher, _):
        (finding,) = api.attach(launcher.pid).findings
        (tmp_path / "go").touch()
        assert launcher.wait(180) == 0
    assert (finding.rule, finding.location) in [("stalled", "job.py:9"), ("stalled", "job.py:8")]


@needs_ptrace
def test_job_that_is_almost_always_on_one_line_is_not_stuck(ddprepro, tmp_path):
    source = JOIN + READY + "while True:\n    time.sleep(0.5 * rank)\n    dist.barrier()\n"
    with running([*FORKED, job(tmp_path, source)], 2, cwd=tmp_path) as (launcher, _):
        result = ddprepro("attach", launcher.pid, "--json=-")
    report = json.loads(result.stdout)
    assert (result.returncode, report["stuck"]) == (0, False)
    assert any(ranks_in(place) == {0} and "barrier" in place and "job.py:10" in place for place in report["places"])


@needs_ptrace
@pytest.mark.parametrize(
    ("source", "is_stuck"),
    [
        ("while not os.path.exists('no'):\n    pass", True),
        ("time.sleep(600)", True),
        ("subprocess.Popen(['sleep', '600']).wait(600)", True),  # This wait polls.
        ("for _ in range(6000):\n    time.sleep(0.1)", False),
        ("sum(range(10**12))", False),
        ("subprocess.run(['sha1sum', '/dev/zero'])", False),
    ],
)
def test_waiting_process_is_stuck_and_working_process_is_not(tmp_path, source, is_stuck):
    script = job(tmp_path, f"import os, subprocess, time\nprint('ready', flush=True)\n{source}\n")
    with running([sys.executable, script], cwd=tmp_path) as (process, _):
        # Until a child has started its program, it is a copy of Python, which attach would take for a rank.
        children = psutil.Process(process.pid).children
        while source.startswith("subprocess") and not any(f"'{child.name()}'" in source for child in children()):
            time.sleep(0.05)
        assert api.attach(process.pid).is_stuck is is_stuck


@needs_ptrace
def test_two_nodes_can_be_merged_and_one_node_reports_the_missing_rank(tmp_path):
    script = job(tmp_path, JOIN + READY + ONLY_RANK_0_REDUCES)
    with reserved_port() as port, contextlib.ExitStack() as stack:
        nodes = []
        # With different addresses, attach takes the two ranks for two jobs, as if they were on different nodes.
        for rank, address in enumerate(["127.0.0.1", "localhost"]):
            variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": address, "MASTER_PORT": str(port)}
            nodes.append(
                stack.enter_context(started([sys.executable, script], cwd=tmp_path, env=os.environ | variables))
            )
        assert [node.stdout.readline() for node in nodes] == ["ready\n"] * 2
        reports = [api.attach(node.pid, record=tmp_path / str(rank)) for rank, node in enumerate(nodes)]
    assert any(ranks_in(line) == {1} and "--from" in line for line in reports[0].not_checked)
    (finding,) = api.check_recordings([tmp_path / "0", tmp_path / "1"]).findings
    assert (finding.case, finding.location) == ("rank0_only_collective", "job.py:9")


@needs_ptrace
def test_ranks_started_by_hand_are_found_and_a_retry_loop_is_not_progress(tmp_path):
    source = """\
import os, sys, time, torch.distributed as dist
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=int(sys.argv[1]), world_size=2)
print("ready", flush=True)
for attempt in range(6000 * dist.get_rank()):
    time.sleep(0.2)
dist.barrier()
"""
    command = [sys.executable, job(tmp_path, source)]
    with started([*command, 0], cwd=tmp_path) as first, running([*command, 1], cwd=tmp_path):
        assert first.stdout.readline() == "ready\n"
        report = api.attach(first.pid)
    assert [(finding.rule, finding.location) for finding in report.findings] == [("stalled", "job.py:5")]
    assert f"processes {first.pid}," in report.not_checked[0]  # The ranks are numbered in the order of starting.


@pytest.mark.quick
def test_non_python_or_missing_process_is_a_usage_error(ddprepro):
    with started(["sleep", "600"]) as process:
        assert_usage_error(ddprepro("attach", process.pid), "(sleep) is not Python")
        process.kill()
        wait_until(lambda: not is_alive(psutil.Process(process.pid)))
        assert_usage_error(ddprepro("attach", process.pid), "no process")
    assert_usage_error(ddprepro("attach", process.pid), "no process")
    assert_usage_error(ddprepro("attach", 10**30), "not a process id")


@pytest.mark.quick
@pytest.mark.skipif(not can_run("setpriv --bounding-set=-all true"), reason="needs permission to drop capabilities")
def test_missing_ptrace_permission_is_a_usage_error_with_a_fix():
    with running([sys.executable, "-c", "import time; print('ready', flush=True); time.sleep(600)"]) as (process, _):
        command = ["setpriv", "--bounding-set=-all", *CLI, "attach", str(process.pid)]
        assert_usage_error(subprocess.run(command, capture_output=True, text=True), "SYS_PTRACE", "ddprepro check")
