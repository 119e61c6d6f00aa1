"""Tests of the rule state_differs_before_step."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    at,
    line_of,
    numbers_after,
    parting,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
)

MOMENTUM = {"state": {"momentum_buffer": 1}}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first", "second", "last_equal", "expected"),
    [
        ({}, {"before": [1]}, 79, ("state_differs_before_step", None)),
        ({}, MOMENTUM, 79, ("state_differs_before_step", None)),
        ({}, {"before": [1], "loaded_weights": at(3)}, 64, ("state_differs_before_step", "resume_on_one_rank")),
        ({}, {"before": [1], "writes": 1}, 64, ("state_differs_before_step", None)),
        (MOMENTUM, MOMENTUM | {"before": [1]}, 64, ("state_differs_before_step", None)),
        (
            {},
            MOMENTUM | {"before": [1]},
            64,
            ("parameters_differ", None),
        ),  # Any error in an unchecked step would look like this.
        ({}, {"reductions": 1, "gradients": [1], "lr": "0.2"}, 79, ("state_differs_before_step", None)),
    ],
)
def test_the_evidence_must_show_a_change_outside_a_step(first, second, last_equal, expected):
    events = parting(step_inputs(**first), step_inputs(**second), step=80, last_equal=last_equal)
    assert rules_and_cases(recording(*events)) == [expected]


def test_real_checkpoint_loaded_on_one_rank(tmp_path):
    load = "if rank == 0:\n    model.module.load_state_dict(torch.nn.Linear(4, 1).state_dict())\n"
    finding = run_and_get_finding(tmp_path, PRELUDE + load + "step(data[rank::2])")
    assert (finding.rule, finding.location) == ("state_differs_before_step", line_of("load_state_dict", PRELUDE + load))
    assert (ranks_in(finding.message), numbers_after("step", finding)) == ({0, 1}, {1})
    assert ranks_in(finding.evidence[-1]) == {0}
    assert_matches_example(finding)


@pytest.mark.parametrize(
    ("change", "key_term"),
    [
        ("model.module.bias.data += rank * (number == 2)", "step 2"),
        ("(rank, number) == (1, 2) and optimizer.state.clear()", "step 2"),
        ("optimizer.step = (lambda: None) if (rank, number) == (1, 2) else real_step", "Rank 1 skipped"),
        ("optimizer.step = (lambda: None) if rank else real_step", "not weights"),
    ],
)
def test_real_change_on_one_rank(tmp_path, change, key_term):
    loop = f"real_step = optimizer.step\nfor number in range(5):\n    {change}\n    step(data[rank::2])"
    finding = run_and_get_finding(tmp_path, PRELUDE.replace("lr=0.1", "lr=0.1, momentum=0.9") + loop)
    assert (finding.rule, finding.case) == ("state_differs_before_step", None)
    assert key_term in finding.evidence[-1]
