import pytest
from rule_tools import (
    assert_is_the_sample,
    broken,
    named,
    really,
    recording,
    weights,
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "found"), [(1.0, ("parameters_outside_ddp", "late_parameters")), (2.0, ("parameters_differ", None))]
)
def test_only_the_late_ones_may_differ(old, found):
    assert named(recording(*weights({"old": [1.0], "new": [1.0]}, {"old": [old], "new": [2.0]}, late="new"))) == [found]


def test_a_real_job(tmp_path):
    finding = really(tmp_path, broken("late_parameters"))
    assert (finding.case, finding.evidence[0]) == ("late_parameters", "differing: 0.weight, 0.bias")
    assert_is_the_sample(finding)
