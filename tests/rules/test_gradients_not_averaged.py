"""Tests of the rule gradients_not_averaged."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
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

from ddprepro.probe.protocol import UnreducedStep


@pytest.mark.quick
@pytest.mark.parametrize(
    ("unreduced", "expected"),
    [
        (
            (UnreducedStep("never_called", 1), UnreducedStep("never_called", 2)),
            ("gradients_not_averaged", "bypass_wrapper"),
        ),
        ((UnreducedStep("no_forward", 1), UnreducedStep("no_forward", 2)), ("gradients_not_averaged", None)),
        ((UnreducedStep("no_sync", 1), UnreducedStep("no_sync", 2)), ("gradients_not_averaged", "step_without_sync")),
        (
            (UnreducedStep("no_forward", 1), UnreducedStep("no_forward", 1)),
            ("parameters_differ", None),
        ),  # The program averaged them itself.
    ],
)
def test_the_unreduced_gradients_must_differ(unreduced, expected):
    assert rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [2.0]}, unreduced=unreduced))) == [expected]


def test_real_forward_pass_that_bypasses_ddp(tmp_path):
    source = PRELUDE.replace("model(inputs)", "model.module(inputs)") + "step(data[rank::2])"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case) == ("gradients_not_averaged", "bypass_wrapper")
    assert finding.location == line_of("backward()", source)
    assert (ranks_in(finding), numbers_after("step", finding)) == ({0, 1}, {1})
    assert_matches_example(finding)


@pytest.mark.quick
@pytest.mark.parametrize(("is_reduced", "rule"), [(True, "gradients_not_averaged"), (False, "parameters_differ")])
def test_a_later_change_is_blamed_only_if_ddp_is_known_to_have_reduced(is_reduced, rule):
    inputs = [step_inputs(gradients=[rank], is_reduced=is_reduced) for rank in (0, 1)]
    assert rules_and_cases(recording(*parting(*inputs))) == [(rule, None)]


def test_one_late_step_under_no_sync_is_checked(tmp_path):
    source = (
        PRELUDE
        + """\
for _ in range(40):
    step(data[rank::2])
with model.no_sync():
    step(data[rank::2])
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.case, numbers_after("step", finding.message)) == ("step_without_sync", {41})
    assert finding.location == line_of("no_sync", source)


@pytest.mark.parametrize(
    ("change", "key_term"),
    [
        (("def step", "model.double().float()\ndef step"), "hooks"),
        (("    optimizer.step", "    model.module.bias.grad *= 1 + rank\n    optimizer.step"), "changed"),
        (("    optimizer.step", "    model.module(inputs).sum().backward()\n    optimizer.step"), "second"),
    ],
)
def test_real_job_gets_the_right_reason(tmp_path, change, key_term):
    finding = run_and_get_finding(tmp_path, PRELUDE.replace(*change) + "step(data[rank::2])")
    assert (finding.rule, finding.case) == ("gradients_not_averaged", None)
    assert key_term in finding.evidence[-1]


def test_static_graph_output_is_blamed_only_if_ddp_cannot_find_its_tensors(tmp_path):
    source = """\
import types
class Boxed(torch.nn.Linear):
    def forward(self, inputs):
        return self.box(out=super().forward(inputs))
for box in (dict, types.SimpleNamespace):
    Boxed.box = box
    model = torch.nn.parallel.DistributedDataParallel(Boxed(4, 1), static_graph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        output = model(data[rank::2])
        (output["out"] if box is dict else output.out).sum().backward()
        optimizer.step()
"""
    assert run_and_get_finding(tmp_path, PRELUDE + source).case == "static_graph_output"


def test_a_converted_static_graph_is_not_blamed_on_its_output(tmp_path):
    source = PRELUDE.replace("Linear(4, 1))", "Linear(4, 1), static_graph=True)")
    report = report_on(tmp_path, source + "step(data[rank::2])\nmodel.double().float()\nstep(data[rank::2])")
    assert [finding.case for finding in report.findings] == [None]


def test_real_zero_optimizer_that_keeps_the_weights_equal(tmp_path):
    source = (
        PRELUDE.replace("model(inputs)", "model.module(inputs)")
        + """\
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
step(data[rank::2])
"""
    )
    assert run_and_get_finding(tmp_path, source).case == "bypass_wrapper"
