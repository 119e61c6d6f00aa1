"""Tests for the time_limit_passed rule."""

import shutil

import pytest
from builders import needs_ptrace, with_time_to_start
from rule_tools import assert_matches_example, findings, ranks_in, recording, run_and_get_finding, wait

from ddprepro.evidence.recording import ProcessStack


def finding_at_time_limit(folder, source, seconds, markers=("started",), **options):
    def run(limit):
        finding = run_and_get_finding(folder, source, timeout=limit, **options)
        shutil.rmtree(folder / "recording")  # Another run needs an empty folder.
        return finding

    return with_time_to_start(run, seconds, *(folder / name for name in markers))


@pytest.mark.quick
@pytest.mark.parametrize(("call", "shown"), [("barrier", True), (None, False)])
def test_reasons_for_no_deadlock_proof_are_shown_only_if_every_rank_was_waiting(call, shown):
    states = [wait(0, "barrier", 3), wait(1, call, 5)]
    (finding,) = findings(recording(ending="timeout", returncode=None, waits=states, doubts=["a reason"]))
    assert (finding.rule, "a reason" in finding.evidence[-1]) == ("time_limit_passed", shown)


def test_real_job_that_sleeps(tmp_path):
    source = "import time, torch.distributed as dist\n"
    source += "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    source += "; open('started', 'w').close()\ntime.sleep(600)"
    finding = finding_at_time_limit(tmp_path, source, 20, ranks=False)
    assert (finding.rule, finding.location, ranks_in(finding)) == ("time_limit_passed", "train.py:3", {0})
    assert_matches_example(finding)


@needs_ptrace
def test_real_processes_that_never_call_init_process_group(tmp_path):
    source = "import subprocess; open('started', 'w').close()\nsubprocess.run(['sleep', '600'])\n"
    finding = finding_at_time_limit(tmp_path, source, 5, ranks=False)
    assert (finding.rule, finding.location) == ("time_limit_passed", "train.py:2")
    script, child = finding.evidence
    assert "train.py:2: subprocess.run" in script and "(sleep 600)" in child


@needs_ptrace
def test_real_ranks_before_init_process_group(tmp_path):
    source = """\
import os, time; open("started-" + os.environ["RANK"], "w").close()
if os.environ["RANK"] == "0":
    time.sleep(600)
time.sleep(601)
"""
    finding = finding_at_time_limit(tmp_path, source, 20, ["started-0", "started-1"])
    assert finding.rule == "time_limit_passed"
    assert finding.evidence == ["rank 0 at train.py:3: time.sleep(600)", "rank 1 at train.py:4: time.sleep(601)"]


@pytest.mark.quick
def test_a_stack_that_cannot_be_read_is_said_to_be_missing():
    stacks = [ProcessStack(7, "python train.py", problem="py-spy may not read process 7")]
    (finding,) = findings(recording(ending="timeout", returncode=None, stacks_at_timeout=stacks))
    (line,) = finding.evidence
    assert "python train.py" in line and "may not read" in line
