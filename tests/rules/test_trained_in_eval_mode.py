"""Tests of the rule trained_in_eval_mode."""

import pytest
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    at,
    ddp,
    line_of,
    numbers_after,
    ranks_in,
    recording,
    report_on,
    run_and_get_advice,
)

from ddprepro.probe.protocol import (
    OptimizerStepped,
    TrainedInEvalMode,
)

WITH_DROPOUT = (
    PRELUDE.replace(
        "torch.nn.Linear(4, 1)",
        "torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())",
    )
    + "torch.manual_seed(rank)\n"
)


@pytest.mark.quick
def test_a_rank_that_alone_stays_in_eval_mode_is_named():
    events = (
        (0, OptimizerStepped(observes_modules=True)),
        (0, TrainedInEvalMode(ddp(0), 7, ["drop"], 1, at(20))),
    )
    (given,) = advice(recording(*events))
    assert (given.rule, given.location, given.suspect_ranks) == ("trained_in_eval_mode", "train.py:20", [0])


@pytest.mark.parametrize("ranks", [2, 4])
def test_real_inner_module_that_stays_in_eval_mode_after_step_40(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("FORKED_RANKS", str(ranks))
    source = (
        WITH_DROPOUT
        + """\
for number in range(1, 45):
    if not model.training:
        model.train()
    step(torch.randn(8, 4))
    if number == 41:
        model.module.eval()
"""
    )
    given = run_and_get_advice(tmp_path, source)
    assert (given.rule, given.location) == ("trained_in_eval_mode", line_of(".eval()", source))
    assert (numbers_after("step", given), ranks_in(given)) == ({42}, set(range(ranks)))
    if ranks == 2:
        assert_matches_example(given)


def test_real_linear_probe_whose_frozen_layers_stay_in_eval_mode(tmp_path):
    source = """\
backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()).requires_grad_(False)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(backbone, torch.nn.Linear(4, 1))).eval()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs in data[rank::2].split(8):
    with torch.no_grad():
        model(data)
    step(inputs)
"""
    report = report_on(tmp_path, PRELUDE + source)
    assert (report.findings, report.advice, report.returncode) == ([], [], 0)


def test_real_eval_mode_that_is_intended(tmp_path):
    """BatchNorm is frozen after two steps, and one evaluation comes between the backward pass and the step."""
    source = """\
for number in range(6):
    model.train()
    if number >= 2:
        model.module[1].eval()
    model(torch.randn(8, 4)).sum().backward()
    if number == 4:
        model.eval()
        with torch.no_grad():
            model(data)
    optimizer.step()
"""
    report = report_on(tmp_path, WITH_DROPOUT + source)
    assert (report.findings, report.advice, report.returncode) == ([], [], 0)
