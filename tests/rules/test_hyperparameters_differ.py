import pytest
from rule_tools import (
    PRELUDE,
    SHARDED,
    assert_matches_example,
    findings,
    line_of,
    parting,
    recording,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
    weights,
)


@pytest.mark.quick
def test_it_gives_both_values():
    (finding,) = findings(recording(*parting(step_inputs(lr="0.1"), step_inputs(lr="0.2"))))
    assert (finding.rule, finding.case, finding.location) == ("hyperparameters_differ", None, "train.py:8")
    assert finding.evidence[:2] == ["rank 0: lr = 0.1, set at train.py:8", "rank 1: lr = 0.2, set at train.py:8"]


@pytest.mark.quick
def test_a_setting_that_changed_no_weight_is_no_finding():
    inputs = step_inputs(lr="0.1"), step_inputs(lr="0.2")
    assert rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [1.0]}, inputs=inputs))) == []


@pytest.mark.quick
def test_a_rate_that_differed_between_two_samples():
    inputs = [step_inputs(before=[rank], rates=8.0 + rank) for rank in (0, 1)]
    assert rules_and_cases(recording(*parting(*inputs, step=80, last_equal=64))) == [("hyperparameters_differ", None)]


@pytest.mark.quick
def test_rounding_before_the_step_is_not_taken_for_the_cause():
    rounded = weights({"w": [1.0]}, {"w": [1 + 2e-7]}, step=2, inputs=[step_inputs()] * 2)
    parted = weights({"w": [1.0]}, {"w": [2.0]}, inputs=[step_inputs(), step_inputs(before=[1], lr="0.2")])
    assert rules_and_cases(recording(*rounded, *parted)) == [("hyperparameters_differ", None)]


def test_a_real_scheduler(tmp_path):
    source = (
        PRELUDE
        + """\
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
for _ in range(4):
    step(data[rank::2])
    if rank == 0:
        scheduler.step()
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.location, finding.message[:27]) == (
        line_of("scheduler.step", source),
        "ranks 0 and 1 took step 3 w",
    )
    assert_matches_example(finding)


def test_a_real_assignment_under_fsdp(tmp_path):
    source = SHARDED + 'optimizer.param_groups[0]["weight_decay"] = rank / 10\nstep(data[rank::2])'
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.location) == ("hyperparameters_differ", line_of("weight_decay", source))


def test_real_copies_of_shards_that_are_clipped_by_their_own_norm(tmp_path):
    source = (
        SHARDED
        + """\
copies = [parameter.detach().to_local().clone() for parameter in model.parameters()]
optimizer = torch.optim.SGD(copies, lr=0.1)
model(data[rank::2]).pow(2).mean().backward()
for copy, parameter in zip(copies, model.parameters()):
    copy.grad = parameter.grad.to_local()
torch.nn.utils.clip_grad_norm_(copies, 0.01)
optimizer.step()
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.location) == ("hyperparameters_differ", line_of("clip_grad", source))
