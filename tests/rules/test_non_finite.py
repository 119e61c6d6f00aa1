"""Tests of the rule non_finite."""

import re

import pytest
from rule_tools import (
    PRELUDE,
    SHARDED,
    assert_matches_example,
    at,
    ddp,
    findings,
    has_torch,
    line_of,
    needs_fsdp2,
    numbers_after,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
    weights,
)

from ddprepro.probe.protocol import NonFinite

NAN = {"w": [float("nan")]}
INFINITY = {"w": [float("-inf")]}


def origin(finding):
    """Return the ranks, the steps and the first kind of tensor that the finding's last line names."""
    line = finding.evidence[-1]
    return ranks_in(line), numbers_after("step", line), re.search("input|loss|gradient", line)[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ([(1, 3, "loss"), (1, 3, "gradient")], ({1}, {3}, "loss")),
        ([(1, 3, "input"), (1, 3, "loss")], ({1}, {3}, "input")),
        ([(1, 1, "input"), (1, 3, "input"), (1, 3, "loss")], ({1}, {3}, "loss")),  # The input is a mask.
        ([(0, 1, "loss"), (1, 3, "loss")], ({1}, {3}, "loss")),  # GradScaler skipped step 1.
        ([], (set(), {2}, "loss")),  # Only the last step with finite weights is known.
    ],
)
def test_the_finding_names_where_the_value_first_appeared(tensors, expected):
    events = [(rank, NonFinite(ddp(rank), step, tensor, at(9))) for rank, step, tensor in tensors]
    (finding,) = findings(recording(*events, *weights({"w": [1.0]}, {"w": [1.0]}, step=2), *weights(NAN, NAN)))
    assert (finding.rule, origin(finding), finding.fix) == ("non_finite", expected, "")
    assert finding.evidence[0].endswith(": w")


@pytest.mark.quick
def test_a_constant_infinity_is_a_mask():
    assert rules_and_cases(recording(*weights(INFINITY, INFINITY, step=1), *weights(INFINITY, INFINITY))) == []


LOOP = """\
for number in range(1, STEPS + 1):
    step(data[rank::2] / ((rank, number) != (1, STEPS)))
"""


def test_real_input_with_an_infinity(tmp_path):
    finding = run_and_get_finding(tmp_path, PRELUDE + LOOP.replace("STEPS", "3"))
    assert (finding.rule, finding.location) == ("non_finite", line_of("model(inputs)", PRELUDE))
    assert origin(finding) == ({1}, {3}, "input")
    assert_matches_example(finding)


@needs_fsdp2
def test_real_loss_in_a_step_that_is_not_normally_checked(tmp_path):
    finding = run_and_get_finding(tmp_path, SHARDED + LOOP.replace("STEPS", "43"))
    assert origin(finding) == ({1}, {43}, "loss")


def test_real_nan_gradient_of_a_finite_loss(tmp_path):
    finding = run_and_get_finding(
        tmp_path, PRELUDE + "(model(data[rank::2]) * rank).pow(2).sum().sqrt().backward()\noptimizer.step()"
    )
    assert (finding.rule, numbers_after("step", finding.message)) == ("non_finite", {1})
    if has_torch("2.14"):  # An older torch does not show the probe DDP's buckets, so the rank is not known.
        assert origin(finding) == ({0}, {1}, "gradient")
