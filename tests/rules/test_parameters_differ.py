import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    findings,
    parting,
    recording,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
    weights,
)

MANY = [1.0] * 2000


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "theirs", "size"),
    [
        ([1.0, 2.0], [1.0, 2.5], "size: up to 0.5, among weights of up to 2.5"),
        (
            MANY,
            [1.25, *MANY[1:]],
            "size: up to 0.25, among weights of up to 1.2, in a sample of 512 of their 2,000 values",
        ),
        (MANY, [*MANY[1:], 4.0], "size: the sum of a parameter's values differs by up to 3"),
    ],
)
def test_it_gives_the_size_and_no_fix(ours, theirs, size):
    (finding,) = findings(recording(*weights({"same": [9.0], "w": ours}, {"same": [9.0], "w": theirs})))
    assert (finding.rule, finding.case, finding.fix) == ("parameters_differ", None, "")
    assert finding.evidence == ["differing: w", size]


@pytest.mark.quick
def test_equal_weights_are_no_finding():
    assert rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [1.0]}))) == []


@pytest.mark.quick
def test_a_cause_in_one_model_does_not_explain_another():
    events = weights({"w": [1.0]}, {"w": [2.0]}, late="w") + weights({"v": [1.0]}, {"v": [2.0]}, number=1)
    assert [rule for rule, _ in rules_and_cases(recording(*events))] == ["parameters_differ", "parameters_outside_ddp"]


@pytest.mark.quick
@pytest.mark.parametrize(("step", "difference", "is_found"), [(1, 2e-7, False), (1, 2e-6, True), (400, 2e-6, False)])
def test_rounding_adds_up_with_the_steps(step, difference, is_found):
    assert bool(rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [1 + difference]}, step=step)))) == is_found


@pytest.mark.quick
def test_between_two_samples_it_names_both_and_no_cause():
    inputs = [step_inputs(before=[rank]) for rank in (0, 1)]
    (finding,) = findings(recording(*parting(*inputs, step=80, last_equal=64)))
    assert (finding.rule, finding.message[-7:]) == ("parameters_differ", "step 80")
    assert "they were last seen to agree after step 64" in finding.evidence


@pytest.mark.quick
@pytest.mark.parametrize(
    ("exchange", "step", "is_found"), [("all_reduce", 9, False), ("broadcast", 4, False), ("broadcast", 9, True)]
)
def test_weights_that_are_made_equal_again(exchange, step, is_found):
    again = weights({"w": [3.0]}, {"w": [4.0]}, step=step, inputs=[step_inputs(exchanges=[exchange])] * 2)
    assert bool(rules_and_cases(recording(*parting(step_inputs(), step_inputs()), *again))) == is_found


def test_a_real_job_has_the_true_size(tmp_path):
    loop = """\
for number in range(4):
    if rank == 1 and number == 2:
        optimizer.register_step_post_hook(lambda *_: model.module.bias.data.add_(0.25))
    step(data[rank::2])
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop + "dist.barrier()")
    assert (finding.case, finding.fix, finding.evidence[0]) == (None, "", "differing: bias")
    assert finding.evidence[1].startswith("size: up to 0.25,")
    assert_matches_example(finding)
