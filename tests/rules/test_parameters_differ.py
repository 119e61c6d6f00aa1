"""Tests of the rule parameters_differ."""

import re

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    findings,
    line_of,
    numbers_after,
    parting,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
    weights,
)

ONES = [1.0] * 2000


def numbers_in(line):
    return re.findall(r"\d+(?:[.,]\d+)*", line)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first", "second", "numbers", "is_of_the_sum"),
    [
        ([1.0, 2.0], [1.0, 2.5], ["0.5", "2.5"], False),
        (ONES, [1.25, *ONES[1:]], ["0.25", "1.2", "512", "2,000"], False),
        (ONES, [*ONES[1:], 4.0], ["3"], True),
    ],
)
def test_the_finding_gives_the_size_of_the_difference_and_no_fix(first, second, numbers, is_of_the_sum):
    (finding,) = findings(recording(*weights({"same": [9.0], "w": first}, {"same": [9.0], "w": second})))
    assert (finding.rule, finding.case, finding.fix) == ("parameters_differ", None, "")
    names, size = finding.evidence
    assert names.endswith(": w")
    assert (numbers_in(size), "sum" in size) == (numbers, is_of_the_sum)


@pytest.mark.quick
def test_equal_weights_are_not_reported():
    assert rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [1.0]}))) == []


@pytest.mark.quick
def test_a_cause_in_one_model_does_not_explain_another():
    events = weights({"w": [1.0]}, {"w": [2.0]}, late="w") + weights({"v": [1.0]}, {"v": [2.0]}, number=1)
    assert [rule for rule, _ in rules_and_cases(recording(*events))] == ["parameters_differ", "parameters_outside_ddp"]


@pytest.mark.quick
@pytest.mark.parametrize(("step", "difference", "is_reported"), [(1, 2e-7, False), (1, 2e-6, True), (400, 2e-6, False)])
def test_the_tolerance_for_rounding_grows_with_the_steps(step, difference, is_reported):
    assert bool(rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [1 + difference]}, step=step)))) == is_reported


@pytest.mark.quick
def test_a_divergence_between_two_checked_steps_names_both_and_no_cause():
    inputs = [step_inputs(before=[rank]) for rank in (0, 1)]
    (finding,) = findings(recording(*parting(*inputs, step=80, last_equal=64)))
    assert (finding.rule, numbers_after("step", finding.message)) == ("parameters_differ", {80})
    assert numbers_after("step", finding) == {64, 80}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("collective", "step", "is_reported"), [("all_reduce", 9, False), ("broadcast", 4, False), ("broadcast", 9, True)]
)
def test_weights_that_are_made_equal_again(collective, step, is_reported):
    again = weights({"w": [3.0]}, {"w": [4.0]}, step=step, inputs=[step_inputs(exchanges=[collective])] * 2)
    assert bool(rules_and_cases(recording(*parting(step_inputs(), step_inputs()), *again))) == is_reported


def test_real_job_reports_the_true_size_of_the_difference(tmp_path):
    loop = """\
for number in range(4):
    if rank == 1 and number == 2:
        optimizer.register_step_post_hook(lambda *_: model.module.bias.data.add_(0.25))
    step(data[rank::2])
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop + "dist.barrier()")
    assert (finding.rule, finding.location) == ("parameters_differ", line_of("optimizer.step()", PRELUDE))
    assert (ranks_in(finding), numbers_after("step", finding)) == ({0, 1}, {3})
    assert (finding.case, finding.fix) == (None, "")
    assert finding.evidence[0].endswith(": bias")
    assert numbers_in(finding.evidence[1])[0] == "0.25"
    assert_matches_example(finding)
