"""Tests of the rule parameters_shared."""

import pytest
from rule_tools import (
    assert_matches_example,
    at,
    broken,
    ddp,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

from ddprepro.probe.protocol import SharedStorage


@pytest.mark.quick
@pytest.mark.parametrize(
    ("other_memory", "expected"), [("8:1/77+0", [("parameters_shared", "shared_model_args")]), ("8:1/78+0", [])]
)
def test_the_ranks_must_use_the_same_memory(other_memory, expected):
    events = [
        (rank, SharedStorage(ddp(rank), {"weight": memory}, at(7)))
        for rank, memory in enumerate(["8:1/77+0", other_memory])
    ]
    assert rules_and_cases(recording(*events)) == expected


def test_real_model_passed_to_spawn(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("shared_model_args"), ranks=False)
    assert (finding.rule, finding.case) == ("parameters_shared", "shared_model_args")
    assert (finding.location, ranks_in(finding)) == ("train.py:23", {0, 1})
    assert_matches_example(finding)
