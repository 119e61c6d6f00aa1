import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    line_of,
    parting,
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
    ("unreduced", "found"),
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
        ),  # averaged by hand
    ],
)
def test_it_needs_gradients_that_differ(unreduced, found):
    assert rules_and_cases(recording(*weights({"w": [1.0]}, {"w": [2.0]}, unreduced=unreduced))) == [found]


def test_a_real_forward_round_the_wrapper(tmp_path):
    finding = run_and_get_finding(
        tmp_path, PRELUDE.replace("model(inputs)", "model.module(inputs)") + "step(data[rank::2])"
    )
    assert finding.case == "bypass_wrapper"
    assert_matches_example(finding)


@pytest.mark.quick
@pytest.mark.parametrize(("is_reduced", "rule"), [(True, "gradients_not_averaged"), (False, "parameters_differ")])
def test_gradients_were_changed_afterwards_only_if_the_reduction_is_known(is_reduced, rule):
    inputs = [step_inputs(gradients=[rank], is_reduced=is_reduced) for rank in (0, 1)]
    assert rules_and_cases(recording(*parting(*inputs))) == [(rule, None)]


def test_one_late_step_under_no_sync_is_sampled(tmp_path):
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
    assert (finding.case, finding.message[-7:]) == ("step_without_sync", "step 41")
    assert finding.location == line_of("no_sync", source)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (("def step", "model.double().float()\ndef step"), "hooks did not run"),
        (("    optimizer.step", "    model.module.bias.grad *= 1 + rank\n    optimizer.step"), "changed its own"),
        (("    optimizer.step", "    model.module(inputs).sum().backward()\n    optimizer.step"), "there was another"),
    ],
)
def test_a_real_job_says_why(tmp_path, change, why):
    finding = run_and_get_finding(tmp_path, PRELUDE.replace(*change) + "step(data[rank::2])")
    assert (finding.rule, finding.case) == ("gradients_not_averaged", None)
    assert why in finding.evidence[-1]


def test_a_static_graph_s_output_is_blamed_only_if_it_hid_its_tensors(tmp_path):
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


def test_a_real_sharded_optimizer_that_keeps_the_weights_equal(tmp_path):
    source = (
        PRELUDE.replace("model(inputs)", "model.module(inputs)")
        + """\
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
step(data[rank::2])
"""
    )
    assert run_and_get_finding(tmp_path, source).case == "bypass_wrapper"
