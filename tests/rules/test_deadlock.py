import pytest
from rule_tools import PRELUDE, assert_matches_example, deadlocked, findings, report_on, run_and_get_finding, wait


@pytest.mark.quick
@pytest.mark.parametrize(
    ("waits", "remark"),
    [
        ([wait(0, "barrier", 3), wait(1, "send", 5, rank_tests=["train.py:4"])], "the opposite call"),
        ([wait(0, "broadcast", 3), wait(1, "broadcast", 3)], "on one line"),
        ([wait(0, "backward", 3), wait(1, "DDP.forward", 2)], "different parts"),
        ([wait(0, "all_reduce", 3), wait(1, "barrier", 5)], "different collectives"),
    ],
)
def test_places_alone_name_no_case_and_give_no_fix(waits, remark):
    (finding,) = findings(deadlocked(*waits))
    assert (finding.rule, finding.case, finding.fix) == ("deadlock", None, "")
    assert remark in finding.evidence[-1]


def test_a_real_job(tmp_path):
    finding = run_and_get_finding(tmp_path, PRELUDE + "dist.recv(torch.ones(1), 1 - rank)")
    assert finding.evidence[0].startswith("ranks 0-1 in recv at train.py:13")
    assert_matches_example(finding)


@pytest.mark.parametrize("handle", ["work", "work.get_future()"])
def test_a_real_wait_on_a_handle_is_proved(tmp_path, handle):
    source = f"""\
groups = [dist.new_group(), dist.new_group()]
work = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
{handle}.wait()
"""
    report = report_on(tmp_path, PRELUDE + source)
    assert (report.ending, len(report.findings)) == ("deadlock", 1), report.stderr
