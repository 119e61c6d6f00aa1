"""Tests of the rule replicas_start_different."""

import pytest
from rule_tools import (
    SHARDED_JOB,
    advice,
    assert_matches_example,
    at,
    ddp,
    findings,
    line_of,
    needs_meshes,
    ranks_in,
    recording,
    rules_and_cases,
    sharded_finding,
    step_inputs,
    weights,
)

from ddprepro.probe.protocol import (
    ModuleOrigin,
    ModuleOrigins,
    TensorParallelInputs,
)


def starts(kind="fsdp", **layout):
    inputs = step_inputs(before=[1]), step_inputs(before=[2])
    return weights({"a.w": [1.0]}, {"a.w": [2.0]}, step=1, inputs=inputs, kind=kind, **{"is_broadcast": False} | layout)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("seeds", "seeded_at", "location", "case"),
    [
        ((0, 1), at(3), "train.py:3", "hsdp_unsynced_init"),
        ((5, 6), None, "train.py:4", "hsdp_unsynced_init"),
        ((0, 0), at(3), "train.py:4", None),
    ],
)
def test_the_seed_is_blamed_only_if_it_differed_when_the_module_was_created(seeds, seeded_at, location, case):
    origins = [
        (rank, ModuleOrigins(ddp(rank, kind="fsdp"), [ModuleOrigin(["a"], at(4), seeds[rank], seeded_at)]))
        for rank in (0, 1)
    ]
    (finding,) = findings(recording(*starts(), *origins))
    assert (finding.rule, finding.location, finding.case) == ("replicas_start_different", location, case)


@pytest.mark.quick
def test_weights_that_ddp_has_broadcast_were_changed_afterwards():
    assert rules_and_cases(recording(*starts("ddp", is_broadcast=True))) == [("state_differs_before_step", None)]
    assert rules_and_cases(recording(*starts("ddp"))) == [("replicas_start_different", None)]


@pytest.mark.quick
@pytest.mark.parametrize("activations_differ", [False, True])
def test_undeclared_replicas_may_be_split_by_hand_unless_a_replicated_tensor_differs(activations_differ):
    inputs = [(rank, TensorParallelInputs(1, [0, 1], 7, [rank * activations_differ], at(9))) for rank in (0, 1)]
    recorded = recording(*starts("dtensor", is_undeclared=True), *inputs)
    reported, other = (findings, advice) if activations_differ else (advice, findings)
    assert ([each.rule for each in reported(recorded)], other(recorded)) == (["replicas_start_different"], [])


@needs_meshes
@pytest.mark.parametrize(
    ("ranks", "layout", "case", "replicas"),
    [
        (2, "hsdp", "hsdp_unsynced_init", [{0, 1}]),
        (4, "hsdp", "hsdp_unsynced_init", [{0, 2}, {1, 3}]),
        (2, "tp", None, [{0, 1}]),
        (4, "fsdp1", None, [{0, 2}, {1, 3}]),
    ],
)
def test_real_model_that_is_seeded_by_rank(tmp_path, ranks, layout, case, replicas):
    finding = sharded_finding(tmp_path, ranks, f"{layout}+seed")
    assert (finding.rule, finding.case) == ("replicas_start_different", case)
    assert finding.location == line_of("the model's seed", SHARDED_JOB)
    assert ranks_in(finding.message) in replicas
    if (ranks, layout) == (2, "hsdp"):
        assert_matches_example(finding)
