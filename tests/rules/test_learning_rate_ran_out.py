"""Tests of the rule learning_rate_ran_out."""

import pytest
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    at,
    line_of,
    numbers_after,
    recording,
    run_and_get_advice,
    step_inputs,
    weights,
)

from ddprepro.probe.protocol import Hyperparameter


@pytest.mark.quick
@pytest.mark.parametrize(("first_zero", "rules"), [(10, ["learning_rate_ran_out"]), (19, []), (1, [])])
def test_the_learning_rate_must_fall_to_zero_well_before_the_end(first_zero, rules):
    events = []
    for step in range(1, 21):
        inputs = step_inputs()
        inputs.settings["lr"] = Hyperparameter(["0" if step >= first_zero else "0.1"], at(9), step, by_scheduler=True)
        events += weights({"w": [1.0]}, {"w": [1.0]}, step=step, inputs=[inputs] * 2)
    assert [finding.rule for finding in advice(recording(*events))] == rules


def test_real_scheduler_that_is_stepped_once_for_each_rank(tmp_path):
    loop = """\
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0, 1 - done / 12))
for _ in range(12):
    step(data[rank::2])
    scheduler.step(), scheduler.step()
"""
    finding = run_and_get_advice(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.location) == ("learning_rate_ran_out", line_of("scheduler.step", PRELUDE + loop))
    assert numbers_after("step", finding) == {7, 12}
    assert_matches_example(finding)
