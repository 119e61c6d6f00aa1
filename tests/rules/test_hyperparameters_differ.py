"""Tests of the rule hyperparameters_differ."""

import pytest
from rule_tools import (
    PRELUDE,
    SHARDED,
    assert_matches_example,
    findings,
    line_of,
    needs_fsdp2,
    numbers_after,
    parting,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
    weights,
)


@pytest.mark.quick
def test_the_finding_gives_both_values():
    (finding,) = findings(recording(*parting(step_inputs(lr="0.1"), step_inputs(lr="0.2"))))
    assert (finding.rule, finding.case, finding.location) == ("hyperparameters_differ", None, "train.py:8")
    for rank, value in enumerate(["lr = 0.1", "lr = 0.2"]):
        line = finding.evidence[rank]
        assert (ranks_in(line), value in line, "train.py:8" in line) == ({rank}, True, True)


@pytest.mark.quick
def test_a_difference_that_changed_no_weight_is_not_reported():
    inputs = step_inputs(lr="0.1"), step_inputs(lr="0.2")
    assert rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [1.0]}, inputs=inputs))) == []


@pytest.mark.quick
def test_a_learning_rate_that_differed_between_two_checked_steps():
    inputs = [step_inputs(before=[rank], rates=8.0 + rank) for rank in (0, 1)]
    assert rules_and_cases(recording(*parting(*inputs, step=80, last_equal=64))) == [("hyperparameters_differ", None)]


@pytest.mark.quick
def test_rounding_before_the_step_is_not_mistaken_for_the_cause():
    rounded = weights({"w": [1.0]}, {"w": [1 + 2e-7]}, step=2, inputs=[step_inputs()] * 2)
    diverged = weights({"w": [1.0]}, {"w": [2.0]}, inputs=[step_inputs(), step_inputs(before=[1], lr="0.2")])
    assert rules_and_cases(recording(*rounded, *diverged)) == [("hyperparameters_differ", None)]


def test_real_scheduler_that_steps_on_one_rank(tmp_path):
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
    assert (finding.rule, finding.location) == ("hyperparameters_differ", line_of("scheduler.step", source))
    assert (ranks_in(finding), numbers_after("step", finding)) == ({0, 1}, {3})
    assert_matches_example(finding)


@needs_fsdp2
def test_real_assignment_under_fsdp(tmp_path):
    source = SHARDED + 'optimizer.param_groups[0]["weight_decay"] = rank / 10\nstep(data[rank::2])'
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.location) == ("hyperparameters_differ", line_of("weight_decay", source))


@needs_fsdp2
def test_real_fsdp_shards_that_are_clipped_by_their_local_norm(tmp_path):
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
