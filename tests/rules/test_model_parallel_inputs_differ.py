"""Tests of the rule model_parallel_inputs_differ."""

import pytest
from rule_tools import (
    SHARDED_JOB,
    assert_matches_example,
    at,
    findings,
    line_of,
    needs_meshes,
    parting,
    ranks_in,
    recording,
    rules_and_cases,
    sharded_finding,
    step_inputs,
)

from ddprepro.probe.protocol import (
    PipelineBatch,
    PipelineStageCreated,
    TensorParallelInputs,
    TensorParallelismUsed,
)


def peers(samples, replicated):
    inputs = [(rank, TensorParallelInputs(1, [0, 1], samples[rank], replicated[rank], at(9))) for rank in (0, 1)]
    return [(0, TensorParallelismUsed(2)), *inputs]


def stages(first, last, datasets=(0, 0)):
    """Return the events of three calls. Each stage is a function from the call to its columns and what it passes."""
    events = [(rank, PipelineStageCreated(rank, 2, [0, 1])) for rank in (0, 1)]
    for call in (1, 2, 3):
        for rank, (columns, passed) in enumerate([first(call), last(call)]):
            shapes = ["float"] * len(columns)
            events.append(
                (rank, PipelineBatch(call, [0, 1], bool(rank), columns, shapes, passed, datasets[rank], at(5), at(9)))
            )
    return events


@pytest.mark.quick
@pytest.mark.parametrize(
    ("events", "is_found"),
    [
        pytest.param(peers((1, 2), ([1], [2])), True, id="different_samples"),
        pytest.param(peers((1, 2), ([1], [1])), False, id="broadcast_in_the_model"),
        pytest.param(peers((1, 2), ([], [])), False, id="sequence_parallel"),
        pytest.param(peers((1, 1), ([1], [2])), False, id="kernels_that_are_not_deterministic"),
        pytest.param(stages(lambda n: ([n, -n], [n]), lambda n: ([n + 5, n], [n])), True, id="other_batches"),
        pytest.param(stages(lambda n: ([n, -n], [n]), lambda n: ([n + 5, -n], [-n])), False, id="augmented_inputs"),
        pytest.param(stages(lambda n: ([n, -n], [n]), lambda n: ([n, n + 5], [n + 5])), True, id="equal_masks"),
        pytest.param(stages(lambda n: ([n], [n]), lambda n: ([-n], [-n])), False, id="a_loader_of_labels"),
        pytest.param(stages(lambda n: ([n], [n]), lambda n: ([-n], [-n]), (3, 3)), True, id="one_dataset"),
        pytest.param(stages(lambda n: ([n], [7]), lambda n: ([-n], [8])), True, id="shifted_tokens"),
        pytest.param(stages(lambda n: ([n, 0], [n]), lambda n: ([0, n], [n])), False, id="placeholders"),
    ],
)
def test_which_inputs_are_reported(events, is_found):
    assert [each.rule for each in findings(recording(*events))] == ["model_parallel_inputs_differ"] * is_found


@pytest.mark.quick
def test_activations_that_differ_explain_replicas_that_diverge():
    diverging = parting(step_inputs([1]), step_inputs([2]), kind="dtensor", is_broadcast=False)
    assert rules_and_cases(recording(*diverging)) == [("parameters_differ", None)]
    assert rules_and_cases(recording(*diverging, *peers((1, 1), ([1], [2])))) == [
        ("model_parallel_inputs_differ", None)
    ]


@needs_meshes
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(("layout", "case"), [("tp", "tp_inputs_differ"), ("pipeline", None)])
def test_real_sampler_that_splits_by_global_rank(tmp_path, ranks, layout, case):
    finding = sharded_finding(tmp_path, ranks, f"{layout}+global_rank")
    assert (finding.rule, finding.case, ranks_in(finding)) == ("model_parallel_inputs_differ", case, {0, 1})
    assert finding.location == line_of("sampler = ", SHARDED_JOB)
    if (ranks, layout) == (2, "tp"):
        assert_matches_example(finding)
