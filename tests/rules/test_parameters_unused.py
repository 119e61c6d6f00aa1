import pytest
from rule_tools import (
    assert_matches_example,
    at,
    broken,
    findings,
    recording,
    rules_and_cases,
    run_and_get_finding,
    weights,
)

from ddprepro.probe.protocol import UncaughtException, UnusedParameters

ERROR = UncaughtException("RuntimeError", "Expected to have finished reduction in the prior iteration", [at(8)])


@pytest.mark.quick
def test_it_explains_the_error_and_the_drift():
    drift = weights({"a": [1.0]}, {"a": [2.0]})
    (finding,) = findings(recording(*drift, (1, ERROR), (1, UnusedParameters(["head.bias"])), returncode=1))
    assert (finding.rule, finding.evidence) == ("parameters_unused", ["got no gradient: head.bias"])


@pytest.mark.quick
def test_an_earlier_error_on_another_rank_comes_first():
    earlier = UncaughtException("KeyError", "'x'", [at(3)])
    assert rules_and_cases(recording((0, earlier), (1, ERROR), (1, UnusedParameters(["a"])), returncode=1)) == [
        ("job_failed", None)
    ]


@pytest.mark.quick
def test_an_option_that_is_already_on_is_not_the_fix():
    (finding,) = findings(recording((1, ERROR), (1, UnusedParameters(["a"], searched=True)), returncode=1))
    assert (finding.rule, finding.case, finding.fix) == ("parameters_unused", None, "")


def test_a_real_job(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("unused_parameters"))
    assert finding.evidence == ["got no gradient: classification.weight, classification.bias"]
    assert_matches_example(finding)
