import pytest
from rule_tools import (
    PRELUDE,
    assert_is_the_sample,
    at,
    ddp,
    named,
    really,
    recording,
)

from ddprepro.probe.protocol import (
    Sampler,
    TrainingPass,
)


@pytest.mark.quick
@pytest.mark.parametrize(("replicas", "cases"), [(4, ["sampler_replicas"]), (2, []), (1, [None])])
def test_against_the_size_of_the_group(replicas, cases):
    events = [(rank, TrainingPass(ddp(rank), False, 0, 64, Sampler(0, replicas, True, 0), at(5))) for rank in (0, 1)]
    assert named(recording(*events)) == [("sampler_size_wrong", case) for case in cases]


def test_a_real_job(tmp_path):
    finding = really(
        tmp_path,
        PRELUDE + "for inputs in DataLoader(data, 8, sampler=DistributedSampler(data, 4, rank)):\n    step(inputs)",
    )
    assert finding.case == "sampler_replicas"
    assert_is_the_sample(finding)
