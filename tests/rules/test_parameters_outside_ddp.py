"""Tests of the rule parameters_outside_ddp."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    broken,
    ddp,
    line_of,
    numbers_after,
    parting,
    ranks_in,
    recording,
    report_on,
    rules_and_cases,
    run_and_get_finding,
    step_inputs,
    weights,
)

from ddprepro.probe.protocol import ParametersRecreated


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "expected"), [(1.0, ("parameters_outside_ddp", "late_parameters")), (2.0, ("parameters_differ", None))]
)
def test_late_parameters_are_blamed_only_if_no_others_differ(old, expected):
    events = weights({"old": [1.0], "new": [1.0]}, {"old": [old], "new": [2.0]}, late="new")
    assert rules_and_cases(recording(*events)) == [expected]


def test_real_parameters_that_are_unfrozen_after_wrapping(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("late_parameters"))
    assert (finding.rule, finding.case) == ("parameters_outside_ddp", "late_parameters")
    assert finding.location == line_of("optimizer.step()", broken("late_parameters"))
    assert (ranks_in(finding), numbers_after("step", finding)) == ({0, 1}, {4})
    assert finding.evidence[0].endswith(": 0.weight, 0.bias")
    assert_matches_example(finding)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("communication", "matrices", "is_reported"),
    [
        ({}, [0], True),
        ({"crosses": True}, [], True),  # a contrastive loss's temperature
        ({"crosses": True}, [0], False),
        ({"transfers": True}, [], False),
        ({"exchanges": ["reduce_scatter"]}, [0], False),
    ],
)
def test_unwrapped_parameters_may_be_model_parallel(communication, matrices, is_reported):
    inputs = [step_inputs(gradients=[rank], reductions=1, **communication) for rank in (0, 1)]
    recorded = recording(*parting(*inputs, kind="loose", matrices=matrices))
    assert rules_and_cases(recorded) == ([("parameters_outside_ddp", "unwrapped_parameters")] if is_reported else [])


@pytest.mark.quick
def test_parameters_that_are_recreated_for_each_batch_are_not_compared():
    events = parting(step_inputs(gradients=[0]), step_inputs(gradients=[1]), kind="loose")
    assert rules_and_cases(recording(*events, (0, ParametersRecreated(ddp(0, kind="loose"))))) == []


def test_real_unwrapped_head_is_the_only_finding_although_clipping_spreads_the_difference(tmp_path):
    source = (
        PRELUDE
        + """\
head = torch.nn.Linear(1, 1)
optimizer.add_param_group({"params": head.parameters()})
head(model(data[rank::2])).pow(2).mean().backward()
torch.nn.utils.clip_grad_norm_([*model.parameters(), *head.parameters()], 1e-3)
optimizer.step()
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.case, finding.location) == ("unwrapped_parameters", line_of("head = ", source))
    assert finding.evidence[0].endswith(": head.weight, head.bias")


def test_real_model_that_is_never_wrapped(tmp_path):
    source = PRELUDE.replace("torch.nn.parallel.DistributedDataParallel", "") + "step(data[rank::2])"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case, finding.location) == ("parameters_outside_ddp", None, line_of("SGD", source))


def test_real_parameter_that_is_replaced(tmp_path):
    replace = "model.module.load_state_dict(torch.nn.Linear(4, 1).state_dict(), assign=True)\n"
    finding = run_and_get_finding(
        tmp_path, PRELUDE.replace("optimizer = ", replace + "optimizer = ") + "step(data[rank::2])"
    )
    assert finding.case == "late_parameters"


UNWRAPPED = PRELUDE.replace("torch.nn.parallel.DistributedDataParallel", "") + "import copy\n"
SHARDED_LOOP = "for inputs in DataLoader(data, 8, sampler=DistributedSampler(data)):\n"
SHUFFLED_LOOP = "torch.manual_seed(rank)\nfor inputs in DataLoader(data, 8, shuffle=True): step(inputs)\n"
INNER_LOOP = """\
    model = copy.deepcopy(slow)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step(inputs), step(inputs)
    for old, new in zip(slow.parameters(), model.parameters()):
        old.grad = old.data - new.data
        dist.all_reduce(old.grad)
"""
REPTILE = "slow, outer = model, optimizer\n" + SHARDED_LOOP + INNER_LOOP + "    outer.step()\n"
AVERAGED_ROUNDS = """\
    optimizer = torch.optim.Adam(model.parameters())
    step(inputs), step(inputs)
    for parameter in model.parameters():
        dist.all_reduce(parameter.data.div_(2))
"""
INTENDED_DIVERGENCE = {
    "reptile": REPTILE,
    "reptile, stopped in its first inner loop": REPTILE,
    "reptile with no outer optimizer": "slow = model\n"
    + SHARDED_LOOP
    + INNER_LOOP
    + "        old.data -= old.grad / 4",
    "federated averaging": SHARDED_LOOP + AVERAGED_ROUNDS,
    "federated averaging of a part": SHARDED_LOOP + "    step(inputs), dist.all_reduce(model.weight.data.div_(2))",
    "a linear probe after training": "model = torch.nn.parallel.DistributedDataParallel(model)\nstep(data[rank::2])\n"
    "model = torch.nn.Linear(4, 2)\noptimizer = torch.optim.Adam(model.parameters())\n"
    + SHARDED_LOOP
    + "    step(inputs)",
    "an ensemble that is never saved": SHUFFLED_LOOP,
    "an ensemble on data shards": SHARDED_LOOP
    + "    step(inputs)\ntorch.save({'model': model.state_dict()}, f'{rank}.pt')",
    "a search over learning rates": "optimizer.param_groups[0]['lr'] *= 1 + rank\nfor _ in range(4): step(data)",
}


@pytest.mark.parametrize("name", INTENDED_DIVERGENCE)
def test_an_intended_divergence_gets_at_most_advice(tmp_path, name):
    report = report_on(tmp_path, UNWRAPPED + INTENDED_DIVERGENCE[name], steps=2 if "stopped" in name else None)
    assert report.findings == [], report.stderr
    assert len(report.advice) == (name != "reptile")
    assert all("--ignore parameters_outside_ddp" in advice.fix for advice in report.advice)


TWO_MODELS = """\
critic = torch.nn.Linear(4, 3)
other = torch.optim.Adam(critic.parameters())
"""
FORGOTTEN_WRAPPER = {
    "data shards": SHARDED_LOOP + "    step(inputs)",
    "one checkpoint": SHUFFLED_LOOP + "if rank == 0: torch.save(model, 'model.pt')",
    "a file of other state for each rank": SHARDED_LOOP
    + "    step(inputs)\ntorch.save(torch.get_rng_state(), f'{rank}.pt')",
    "two models": TWO_MODELS + SHARDED_LOOP + "    step(inputs), critic(inputs).sum().backward(), other.step()",
    "a new optimizer in each epoch": "for _ in range(3):\n optimizer = torch.optim.Adam(model.parameters())\n "
    + SHARDED_LOOP
    + "  step(inputs)",
}


@pytest.mark.parametrize("name", FORGOTTEN_WRAPPER)
def test_a_forgotten_wrapper_is_one_finding(tmp_path, name):
    report = report_on(tmp_path, UNWRAPPED + FORGOTTEN_WRAPPER[name])
    rules = [finding.rule for finding in report.findings + report.advice if finding.rule != "same_order_each_epoch"]
    assert (rules, report.failed) == (["parameters_outside_ddp"], True), report.stderr
