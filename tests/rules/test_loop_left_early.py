"""Tests for the loop_left_early rule."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    broken,
    deadlocked,
    findings,
    has_torch,
    numbers_after,
    ranks_in,
    rules_and_cases,
    run_and_get_finding,
    wait,
)

from ddprepro.probe.protocol import Progress

LOOP = ["train.py:2"]
EXIT = {"exits": ["train.py:6"]}
SKIP = {"skips": ["train.py:3"]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("finished", "waiting", "flow", "case"),
    [
        (Progress(7, True), Progress(8), EXIT | SKIP, "uneven_inputs"),  # a shorter data shard
        (Progress(7, True), Progress(5, whole_pass=8), {}, "uneven_inputs"),  # the same, some epochs later
        (Progress(8, True), Progress(8), {}, None),  # an extra backward pass somewhere
        (Progress(8, True), Progress(8, True), EXIT | {"resumable": LOOP}, None),
        (Progress(8, True), Progress(8), SKIP, None),  # a batch may have been skipped
        (Progress(8, True), Progress(8, True), EXIT, "early_stop_one_rank"),  # rank 1 began another epoch
        (Progress(3), Progress(4), EXIT, "early_stop_one_rank"),  # a break in mid-epoch
        (Progress(4), Progress(4), EXIT, None),  # both may have been about to break
        (Progress(), Progress(), {}, "uneven_inputs"),  # no DataLoader, and the loop has no other exit
        (Progress(), Progress(), EXIT, None),
        (Progress(), Progress(), EXIT | {"rank_exits": ["train.py:6"]}, "early_stop_one_rank"),
    ],
)
def test_a_case_is_named_only_if_one_reason_is_possible(finished, waiting, flow, case):
    states = wait(0, "barrier", 9, finished), wait(1, "backward", 4, waiting, loops=LOOP, **flow)
    assert rules_and_cases(deadlocked(*states)) == [("loop_left_early", case)]


@pytest.mark.quick
@pytest.mark.parametrize("flow", [{"loops": LOOP}, {"conditions": ["train.py:8"]}])
def test_a_rank_inside_the_loop_or_inside_a_condition_may_not_have_left(flow):
    states = wait(0, "barrier", 9, **flow), wait(1, "backward", 4, loops=LOOP)
    assert rules_and_cases(deadlocked(*states)) == [("deadlock", None)]


def test_real_shorter_data_shard(tmp_path):
    loop = """\
for inputs in DataLoader(data[:24] if rank == 0 else data[24:], 8):
    step(inputs)
dist.barrier()
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case, finding.location) == ("loop_left_early", "uneven_inputs", "train.py:11")
    assert numbers_after("collective", finding) == ({9} if has_torch("2.14") else {5})
    reason = finding.evidence[2]
    assert (ranks_in(reason), numbers_after("after", reason)) == ({0}, {3})
    if has_torch("2.14"):
        assert_matches_example(finding)


def test_real_early_stop(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("early_stop_one_rank"))
    assert (finding.rule, finding.case, finding.location) == ("loop_left_early", "early_stop_one_rank", "train.py:34")


@pytest.mark.quick
def test_no_case_is_named_if_another_exit_than_the_rank_dependent_one_may_have_been_taken():
    flow = {"loops": LOOP, "exits": ["train.py:3", "train.py:6"], "rank_exits": ["train.py:6"]}
    states = wait(0, "barrier", 9, Progress(3)), wait(1, "backward", 4, Progress(4), **flow)
    (finding,) = findings(deadlocked(*states))
    assert (finding.case, finding.location, "train.py:3" in finding.evidence[-1]) == (None, "train.py:6", True)


def test_real_short_shard_in_a_loop_that_join_cannot_handle(tmp_path):
    """The rank-dependent condition is correct, because each of its branches calls the broadcast."""
    loop = """\
for inputs in data[rank::2][: 16 + 8 * rank].split(8):
    step(inputs)
    dist.all_reduce(inputs.sum())
if rank == 0:
    dist.broadcast(torch.ones(2), 0)
else:
    dist.broadcast(torch.empty(2), 0)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("loop_left_early", "uneven_inputs", [0])
    assert "with model.join()" not in finding.fix
