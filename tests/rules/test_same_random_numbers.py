"""Tests of the rule same_random_numbers."""

import pytest
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    at,
    ddp,
    line_of,
    recording,
    report_on,
    run_and_get_advice,
)

from ddprepro.probe.protocol import RngStates


@pytest.mark.quick
@pytest.mark.parametrize(
    ("states", "cases"),
    [
        (lambda rank, step: {"torch": step}, ["same_noise"]),
        (lambda rank, step: {"torch": rank, "numpy.random": step}, [None]),
        (lambda rank, step: {"torch": rank + step}, []),
        (lambda rank, step: {"torch": 1} if step == 3 else {}, []),  # a single shuffle, which the ranks must share
    ],
)
def test_the_rng_state_must_be_equal_after_every_step(states, cases):
    events = [
        (rank, RngStates(ddp(rank), step, states(rank, step), at(5), at(9))) for rank in (0, 1) for step in (2, 3, 4)
    ]
    assert [finding.case for finding in advice(recording(*events))] == cases


def test_real_noise_from_one_seed(tmp_path):
    finding = run_and_get_advice(tmp_path, PRELUDE + "for _ in range(6):\n    step(data[rank::2] + torch.randn(32, 4))")
    assert (finding.rule, finding.location) == ("same_random_numbers", line_of("manual_seed", PRELUDE))
    assert_matches_example(finding)


@pytest.mark.parametrize(
    ("collate", "rules"), [("torch.stack(rows) + torch.rand(())", ["same_random_numbers"]), ("torch.stack(rows)", [])]
)
def test_real_dataloader_workers(tmp_path, collate, rules):
    loader = f"DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, collate_fn=lambda rows: {collate})"
    report = report_on(tmp_path, PRELUDE + f"for inputs in {loader}:\n    step(inputs)")
    assert [finding.rule for finding in report.findings + report.advice] == rules
    assert "same_random_numbers" not in report.unchecked_rules
