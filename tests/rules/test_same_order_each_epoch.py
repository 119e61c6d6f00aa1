"""Tests of the rule same_order_each_epoch."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    at,
    ddp,
    line_of,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

from ddprepro.probe.protocol import SamplerInfo, TrainingEpoch


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shuffle", "orders", "count"), [(True, [0, 0], 1), (True, [0, 1], 0), (True, [0], 0), (False, [0, 0], 0)]
)
def test_only_a_shuffle_that_never_changes_is_reported(shuffle, orders, count):
    epochs = [
        (rank, TrainingEpoch(ddp(rank), False, 0, 64, SamplerInfo(0, 2, shuffle, order), at(5)))
        for order in orders
        for rank in (0, 1)
    ]
    assert rules_and_cases(recording(*epochs)) == [("same_order_each_epoch", "missing_set_epoch")] * count


def test_real_job_that_builds_a_sampler_in_each_epoch(tmp_path):
    loop = """\
for _ in range(3):
    for inputs in DataLoader(data, 8, sampler=DistributedSampler(data)):
        step(inputs)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.location) == ("same_order_each_epoch", line_of("for inputs", PRELUDE + loop))
    assert "3" in finding.message.split()
    assert_matches_example(finding)


def test_real_custom_sampler(tmp_path):
    loop = """\
class Custom(DistributedSampler):
    def __iter__(self):
        return super().__iter__()
loader = DataLoader(data, 8, sampler=Custom(data))
for epoch in range(2):
    for inputs in loader:
        step(inputs)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case) == ("same_order_each_epoch", None)
