"""Tests of the rule sampler_size_wrong."""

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
@pytest.mark.parametrize(("replicas", "cases"), [(4, ["sampler_replicas"]), (2, []), (1, [None])])
def test_num_replicas_is_compared_with_the_size_of_the_process_group(replicas, cases):
    events = [
        (rank, TrainingEpoch(ddp(rank), False, 0, 64, SamplerInfo(0, replicas, True, 0), at(5))) for rank in (0, 1)
    ]
    assert rules_and_cases(recording(*events)) == [("sampler_size_wrong", case) for case in cases]


def test_real_sampler_with_too_many_replicas(tmp_path):
    source = PRELUDE + "for inputs in DataLoader(data, 8, sampler=DistributedSampler(data, 4, rank)):\n    step(inputs)"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case) == ("sampler_size_wrong", "sampler_replicas")
    assert finding.location == line_of("for inputs", source)
    assert_matches_example(finding)
