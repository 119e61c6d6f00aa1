"""Tests for the rank_left_early rule."""

import pytest
from rule_tools import (
    LAUNCHER,
    PRELUDE,
    assert_matches_example,
    at,
    numbers_after,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

from ddprepro.probe.protocol import ChildExited, UncaughtException


@pytest.mark.quick
@pytest.mark.parametrize(
    ("status", "rule", "case"),
    [(0, "rank_left_early", None), (3, "job_failed", None), (-9, "job_failed", "host_oom_kill")],
)
def test_rule_applies_only_if_the_peer_exited_with_status_0(status, rule, case):
    error = UncaughtException("RuntimeError", "Connection closed by peer", [at(5)])
    assert rules_and_cases(recording((LAUNCHER, ChildExited(101, status)), (0, error), returncode=1)) == [(rule, case)]


def test_real_exit_while_a_peer_is_in_recv(tmp_path):
    early_exit = "dist.barrier()\nif rank == 1:\n    time.sleep(1)\n    os._exit(0)\n"
    finding = run_and_get_finding(tmp_path, PRELUDE + early_exit + "dist.recv(torch.ones(1), 1)")
    assert (finding.rule, finding.location, ranks_in(finding.message)) == ("rank_left_early", "train.py:17", {0})
    (reason,) = finding.evidence
    assert (ranks_in(reason), numbers_after("status", reason)) == ({1}, {0})
    assert_matches_example(finding)
