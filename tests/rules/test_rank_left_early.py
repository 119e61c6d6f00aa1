import pytest
from rule_tools import LAUNCHER, PRELUDE, assert_matches_example, at, recording, rules_and_cases, run_and_get_finding

from ddprepro.probe.protocol import ChildExited, UncaughtException


@pytest.mark.quick
@pytest.mark.parametrize(
    ("status", "rule", "case"),
    [(0, "rank_left_early", None), (3, "job_failed", None), (-9, "job_failed", "host_oom_kill")],
)
def test_only_a_peer_that_ended_well_left_early(status, rule, case):
    lost = UncaughtException("RuntimeError", "Connection closed by peer", [at(5)])
    assert rules_and_cases(recording((LAUNCHER, ChildExited(101, status)), (0, lost), returncode=1)) == [(rule, case)]


def test_a_real_job(tmp_path):
    leaves = "dist.barrier()\nif rank == 1:\n    time.sleep(1)\n    os._exit(0)\n"
    finding = run_and_get_finding(tmp_path, PRELUDE + leaves + "dist.recv(torch.ones(1), 1)")
    assert finding.evidence == ["rank 1 ended with exit status 0 while this one still needed it"]
    assert_matches_example(finding)
