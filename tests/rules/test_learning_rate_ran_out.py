import pytest
from rule_tools import PRELUDE, advice, assert_matches_example, at, recording, run_and_get_advice, step_inputs, weights

from ddprepro.probe.protocol import Hyperparameter


@pytest.mark.quick
@pytest.mark.parametrize(("first_zero", "is_advised"), [(10, True), (19, False), (1, False)])
def test_it_needs_a_rate_that_ends_early(first_zero, is_advised):
    events = []
    for step in range(1, 21):
        inputs = step_inputs()
        inputs.settings["lr"] = Hyperparameter(["0" if step >= first_zero else "0.1"], at(9), step, by_scheduler=True)
        events += weights({"w": [1.0]}, {"w": [1.0]}, step=step, inputs=[inputs] * 2)
    assert [one.rule for one in advice(recording(*events))] == ["learning_rate_ran_out"] * is_advised


def test_a_real_schedule_that_is_stepped_once_for_each_rank(tmp_path):
    loop = """\
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0, 1 - done / 12))
for _ in range(12):
    step(data[rank::2])
    scheduler.step(), scheduler.step()
"""
    assert_matches_example(run_and_get_advice(tmp_path, PRELUDE + loop))
