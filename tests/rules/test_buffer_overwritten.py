from importlib.metadata import version

import pytest
from rule_tools import (
    assert_is_the_sample,
    at,
    broken,
    findings,
    really,
    recording,
)

from ddprepro.catalog.versions import in_range
from ddprepro.probe.protocol import (
    BufferOverwritten,
)


@pytest.mark.quick
def test_each_line_is_one_finding():
    events = [(rank, BufferOverwritten(name, at(5))) for rank in (0, 1) for name in ("b", "a")]
    (finding,) = findings(recording(*events))
    assert (finding.case, finding.evidence) == ("double_forward_buffer", ["overwritten with rank 0's value: a, b"])


def test_a_real_job(tmp_path):
    finding = really(tmp_path, broken("double_forward_buffer"))
    if in_range(version("torch"), ">=2.12"):
        assert_is_the_sample(finding)
    else:
        assert "modified by an inplace operation" in finding.message
