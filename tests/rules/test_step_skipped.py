"""Tests for the step_skipped rule."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    broken,
    call,
    calls,
    findings,
    has_torch,
    numbers_after,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

LOOP = {"loops": ["train.py:2"], "skips": ["train.py:4"]}


def one_step_behind(counters, flow=LOOP):
    """Return a recording in which rank 1 calls a barrier, with these counters, while rank 0 runs another step."""
    step = call(5, via="backward", ways=flow)
    table = calls([step, step], [step, call(9, "barrier", tally=counters)])
    return recording(calls=table, ending="timeout", returncode=None)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("counter", "term", "line", "case"),
    [
        ("dropped_batches", "fetched", 4, "skipped_batch"),
        ("dropped_forwards", "forward pass with", 4, "skipped_batch"),
        ("raised", "exception", 4, None),
        ("without_allreduce", "detached", 5, None),
        ("under_no_sync", "no_sync()", 5, None),
    ],
)
def test_the_step_counters_give_the_reason(counter, term, line, case):
    (finding,) = findings(one_step_behind({counter: 1}))
    assert (finding.rule, finding.case, finding.location) == ("step_skipped", case, f"train.py:{line}")
    assert any(term in text and ranks_in(text) == {1} for text in finding.evidence)


@pytest.mark.quick
def test_forward_pass_whose_backward_cannot_be_skipped_may_be_an_evaluation():
    recorded = one_step_behind({"dropped_forwards": 1}, {"loops": ["train.py:2"]})
    assert "step_skipped" not in dict(rules_and_cases(recorded))


def test_real_skipped_batch(tmp_path):
    loop = """\
for index, inputs in enumerate(DataLoader(data[rank::2], 8)):
    if index == 2 and inputs[0, 0] == data[33, 0]:
        continue
    step(inputs)
dist.all_gather_object([None, None], rank)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case, finding.location) == ("step_skipped", "skipped_batch", "train.py:15")
    # Before torch 2.14, the probe does not see the collectives with which DDP sets up its buckets.
    mismatch = 9 if has_torch("2.14") else 5
    assert numbers_after("collective", finding.message) == {mismatch}
    reason = finding.evidence[2]
    assert (ranks_in(reason), numbers_after("step", reason)) == ({1}, {2})
    assert numbers_after("collective", reason) == {mismatch - 1}
    if has_torch("2.14"):
        assert_matches_example(finding)


def test_real_caught_exception(tmp_path):
    loop = """\
for index in range(4):
    try:
        step(data[:, :3] if (index, rank) == (2, 1) else data[rank::2])
    except RuntimeError as error:
        if "shapes" not in str(error):
            raise
dist.all_gather_object([None, None], rank)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.location) == ("step_skipped", "train.py:16")
    assert any("exception" in line and ranks_in(line) == {1} for line in finding.evidence)


def test_real_case(tmp_path):
    assert run_and_get_finding(tmp_path, broken("skipped_batch")).case == "skipped_batch"
