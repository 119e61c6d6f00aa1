import pytest
from rule_tools import assert_matches_example, at, broken, ddp, recording, rules_and_cases, run_and_get_finding

from ddprepro.probe.protocol import SharedStorage


@pytest.mark.quick
@pytest.mark.parametrize(
    ("theirs", "found"), [("8:1/77+0", [("parameters_shared", "shared_model_args")]), ("8:1/78+0", [])]
)
def test_the_same_memory(theirs, found):
    events = [
        (rank, SharedStorage(ddp(rank), {"weight": memory}, at(7))) for rank, memory in enumerate(["8:1/77+0", theirs])
    ]
    assert rules_and_cases(recording(*events)) == found


def test_a_real_job(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("shared_model_args"), ranks=False)
    assert finding.case == "shared_model_args"
    assert_matches_example(finding)
