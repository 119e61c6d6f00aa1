import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    at,
    line_of,
    parting,
    recording,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
)

MOMENTUM = {"state": {"momentum_buffer": 1}}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "theirs", "last_equal", "found"),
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
        ),  # as after any unsampled step that went wrong
        ({}, {"reductions": 1, "gradients": [1], "lr": "0.2"}, 79, ("state_differs_before_step", None)),
    ],
)
def test_the_change_must_be_shown_to_lie_outside_a_step(ours, theirs, last_equal, found):
    events = parting(step_inputs(**ours), step_inputs(**theirs), step=80, last_equal=last_equal)
    assert rules_and_cases(recording(*events)) == [found]


def test_a_real_load(tmp_path):
    load = "if rank == 0:\n    model.module.load_state_dict(torch.nn.Linear(4, 1).state_dict())\n"
    finding = run_and_get_finding(tmp_path, PRELUDE + load + "step(data[rank::2])")
    assert finding.location == line_of("load_state_dict", PRELUDE + load)
    assert_matches_example(finding)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("model.module.bias.data += rank * (number == 2)", "since step 2"),
        ("(rank, number) == (1, 2) and optimizer.state.clear()", "since step 2"),
        ("optimizer.step = (lambda: None) if (rank, number) == (1, 2) else real_step", "rank 1 left out"),
        ("optimizer.step = (lambda: None) if rank else real_step", "DDP shares gradients"),
    ],
)
def test_a_real_change(tmp_path, change, said):
    loop = f"real_step = optimizer.step\nfor number in range(5):\n    {change}\n    step(data[rank::2])"
    finding = run_and_get_finding(tmp_path, PRELUDE.replace("lr=0.1", "lr=0.1, momentum=0.9") + loop)
    assert (finding.rule, finding.case) == ("state_differs_before_step", None)
    assert said in finding.evidence[-1]
