import pytest
from rule_tools import (
    PRELUDE,
    SHARDED,
    assert_matches_example,
    at,
    ddp,
    findings,
    recording,
    rules_and_cases,
    run_and_get_finding,
    weights,
)

from ddprepro.probe.protocol import NonFinite

NAN, INFINITY = {"w": [float("nan")]}, {"w": [float("-inf")]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("noted", "first"),
    [
        ([(1, 3, "loss"), (1, 3, "gradient")], "first on rank 1, in step 3, in the loss"),
        ([(1, 3, "input"), (1, 3, "loss")], "first on rank 1, in step 3, in an input of the model"),
        ([(1, 1, "input"), (1, 3, "input"), (1, 3, "loss")], "first on rank 1, in step 3, in the loss"),  # a mask
        ([(0, 1, "loss"), (1, 3, "loss")], "first on rank 1, in step 3, in the loss"),  # GradScaler skipped one
        ([], "they were finite after step 2, and no loss since was seen not to be"),
    ],
)
def test_where_it_began(noted, first):
    events = [(rank, NonFinite(ddp(rank), step, what, at(9))) for rank, step, what in noted]
    (finding,) = findings(recording(*events, *weights({"w": [1.0]}, {"w": [1.0]}, step=2), *weights(NAN, NAN)))
    assert (finding.rule, finding.evidence, finding.fix) == ("non_finite", ["in: w", first], "")


@pytest.mark.quick
def test_a_constant_infinity_is_a_mask():
    assert rules_and_cases(recording(*weights(INFINITY, INFINITY, step=1), *weights(INFINITY, INFINITY))) == []


LOOP = """\
for number in range(1, STEPS + 1):
    step(data[rank::2] / ((rank, number) != (1, STEPS)))
"""


def test_a_real_sample(tmp_path):
    finding = run_and_get_finding(tmp_path, PRELUDE + LOOP.replace("STEPS", "3"))
    assert finding.evidence[-1] == "first on rank 1, in step 3, in an input of the model"
    assert_matches_example(finding)


def test_a_real_loss_in_a_step_that_would_not_be_sampled(tmp_path):
    finding = run_and_get_finding(tmp_path, SHARDED + LOOP.replace("STEPS", "43"))
    assert finding.evidence[-1] == "first on rank 1, in step 43, in the loss"


def test_a_real_gradient_of_a_finite_loss(tmp_path):
    finding = run_and_get_finding(
        tmp_path, PRELUDE + "(model(data[rank::2]) * rank).pow(2).sum().sqrt().backward()\noptimizer.step()"
    )
    assert finding.evidence[-1].startswith("first on rank 0, in step 1, in the gradients")
