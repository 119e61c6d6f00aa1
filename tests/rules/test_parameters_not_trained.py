"""Tests of the rule parameters_not_trained."""

import pytest
from rule_tools import (
    PRELUDE,
    SHARDED_JOB,
    advice,
    assert_matches_example,
    at,
    ddp,
    findings,
    line_of,
    needs_meshes,
    recording,
    report_on,
    sharded_finding,
)

from ddprepro.probe.protocol import (
    OptimizerStepped,
    UntrainedParameters,
)


def untrained(step, count=2, idle=2, shapes_match=True):
    return 0, UntrainedParameters(ddp(0), step, idle, 2, ["a", "b"][:count], count, shapes_match, "ddp", at(8))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("events", "found", "advised"),
    [
        pytest.param([untrained(1), untrained(2)], 1, 0, id="stale"),
        pytest.param([untrained(1)], 0, 0, id="one_step"),
        pytest.param([untrained(1), untrained(2), untrained(3, count=0)], 0, 0, id="trained_later"),
        pytest.param([untrained(2, idle=1, shapes_match=False)], 0, 1, id="other_shapes"),
    ],
)
def test_the_evidence_must_hold_in_every_checked_step(events, found, advised):
    recorded = recording((0, OptimizerStepped(observes_modules=True)), *events)
    assert (len(findings(recorded)), len(advice(recorded))) == (found, advised)


@needs_meshes
@pytest.mark.parametrize(
    ("ranks", "layout", "case"),
    [(2, "fsdp", "fsdp_stale_optimizer"), (4, "hsdp", "fsdp_stale_optimizer"), (2, "tp", None)],
)
def test_real_optimizer_that_is_built_before_sharding(tmp_path, ranks, layout, case):
    finding = sharded_finding(tmp_path, ranks, f"{layout}+stale")
    assert (finding.rule, finding.case) == ("parameters_not_trained", case)
    assert finding.location == line_of("stale = ", SHARDED_JOB)
    if layout == "fsdp":
        assert_matches_example(finding)


def test_real_parts_that_are_left_out_on_purpose(tmp_path):
    """The teacher gets gradients and has no optimizer. One optimizer steps without gradients, and one has copies."""
    source = """\
teacher, unused, low = torch.nn.Linear(4, 1), torch.nn.Linear(4, 2), torch.nn.Linear(4, 3)
idle = torch.optim.SGD(unused.parameters(), lr=0.1)
copies = [parameter.detach().clone().requires_grad_() for parameter in low.parameters()]
master = torch.optim.SGD(copies, lr=0.1)
for inputs in data[rank::2].split(8):
    (teacher(inputs).sum() + low(data).sum()).backward()
    step(inputs)
    idle.step()
    for copy, parameter in zip(copies, low.parameters()):
        copy.grad, parameter.data = parameter.grad, copy.data
    master.step()
"""
    report = report_on(tmp_path, PRELUDE + source)
    assert (report.findings, report.advice, report.returncode) == ([], [], 0)
