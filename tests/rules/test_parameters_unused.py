"""Tests of the rule parameters_unused."""

import pytest
from rule_tools import (
    assert_matches_example,
    at,
    broken,
    findings,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
    weights,
)

from ddprepro.probe.protocol import UncaughtException, UnusedParameters

ERROR = UncaughtException("RuntimeError", "Expected to have finished reduction in the prior iteration", [at(8)])


@pytest.mark.quick
def test_one_finding_explains_the_error_and_the_divergence():
    diverged = weights({"a": [1.0]}, {"a": [2.0]})
    (finding,) = findings(recording(*diverged, (1, ERROR), (1, UnusedParameters(["head.bias"])), returncode=1))
    (names,) = finding.evidence
    assert (finding.rule, names.partition(": ")[2]) == ("parameters_unused", "head.bias")


@pytest.mark.quick
def test_an_earlier_error_on_another_rank_comes_first():
    earlier = UncaughtException("KeyError", "'x'", [at(3)])
    assert rules_and_cases(recording((0, earlier), (1, ERROR), (1, UnusedParameters(["a"])), returncode=1)) == [
        ("job_failed", None)
    ]


@pytest.mark.quick
def test_find_unused_parameters_is_not_suggested_if_it_is_already_on():
    (finding,) = findings(recording((1, ERROR), (1, UnusedParameters(["a"], searched=True)), returncode=1))
    assert (finding.rule, finding.case, finding.fix) == ("parameters_unused", None, "")


def test_real_job_names_the_unused_parameters(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("unused_parameters"))
    assert (finding.rule, finding.location) == ("parameters_unused", "train.py:40")
    assert ranks_in(finding) & {0, 1}  # Both ranks raise, in either order.
    (names,) = finding.evidence
    assert names.endswith(": classification.weight, classification.bias")
    assert_matches_example(finding)
