"""Tests for the time_limit_passed rule."""

import pytest
from rule_tools import assert_matches_example, findings, ranks_in, recording, run_and_get_finding, wait


@pytest.mark.quick
@pytest.mark.parametrize(("call", "shown"), [("barrier", True), (None, False)])
def test_reasons_for_no_deadlock_proof_are_shown_only_if_every_rank_was_waiting(call, shown):
    states = [wait(0, "barrier", 3), wait(1, call, 5)]
    (finding,) = findings(recording(ending="timeout", returncode=None, waits=states, doubts=["a reason"]))
    assert (finding.rule, "a reason" in finding.evidence[-1]) == ("time_limit_passed", shown)


def test_real_job_that_sleeps(tmp_path):
    source = "import time, torch.distributed as dist\n"
    source += "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\ntime.sleep(600)"
    finding = run_and_get_finding(tmp_path, source, ranks=False, timeout=20)
    assert (finding.rule, finding.location, ranks_in(finding)) == ("time_limit_passed", "train.py:3", {0})
    assert_matches_example(finding)
