"""Tests for the deadlock rule."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    deadlocked,
    findings,
    ranks_in,
    report_on,
    run_and_get_finding,
    wait,
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("states", "term"),
    [
        ([wait(0, "barrier", 3), wait(1, "send", 5, rank_tests=["train.py:4"])], "recv"),
        ([wait(0, "broadcast", 3), wait(1, "broadcast", 3)], "same line"),
        ([wait(0, "backward", 3), wait(1, "DDP.forward", 2)], "training step"),
        ([wait(0, "all_reduce", 3), wait(1, "barrier", 5)], "skipped"),
    ],
)
def test_stacks_alone_give_no_case_and_no_fix(states, term):
    (finding,) = findings(deadlocked(*states))
    assert (finding.rule, finding.case, finding.fix) == ("deadlock", None, "")
    assert term in finding.evidence[-1]


def test_real_recv_on_both_ranks(tmp_path):
    finding = run_and_get_finding(tmp_path, PRELUDE + "dist.recv(torch.ones(1), 1 - rank)")
    assert (finding.rule, finding.location) == ("deadlock", "train.py:13")
    assert ranks_in(finding.evidence[0]) == {0, 1}
    assert "in recv" in finding.evidence[0]
    assert_matches_example(finding)


@pytest.mark.parametrize("handle", ["work", "work.get_future()"])
def test_real_wait_on_an_async_handle_is_a_deadlock(tmp_path, handle):
    source = f"""\
groups = [dist.new_group(), dist.new_group()]
work = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
{handle}.wait()
"""
    report = report_on(tmp_path, PRELUDE + source)
    assert (report.ending, len(report.findings)) == ("deadlock", 1), report.stderr
