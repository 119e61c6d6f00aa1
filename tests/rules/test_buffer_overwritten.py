"""Tests of the rule buffer_overwritten."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    at,
    broken,
    findings,
    has_torch,
    line_of,
    needs_torch,
    recording,
    report_on,
    run_and_get_finding,
)

from ddprepro.probe.protocol import BufferOverwritten


@pytest.mark.quick
def test_one_finding_per_line_names_all_buffers():
    events = [(rank, BufferOverwritten(name, at(5))) for rank in (0, 1) for name in ("b", "a")]
    (finding,) = findings(recording(*events))
    assert (finding.case, finding.location) == ("double_forward_buffer", "train.py:5")
    assert finding.evidence[0].endswith(": a, b")


def test_real_job_with_two_forward_passes(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("double_forward_buffer"))
    if has_torch("2.12"):
        assert (finding.rule, finding.location) == ("buffer_overwritten", "train.py:60")
        assert_matches_example(finding)
    else:
        assert "modified by an inplace operation" in finding.message


ONE_STEP_DIFFERS = """\
class Scaled(torch.nn.Linear):
    def forward(self, inputs):
        self.scale = inputs.abs().max()
        return super().forward(inputs) / self.scale
network = Scaled(4, 1)
network.register_buffer("scale", torch.ones(()))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data *= 1 + rank
for number in range(12):
    if number == 10:
        {earlier}
        loss = model(data).mean()
        with torch.set_grad_enabled({with_gradients}):
            other = model(data).mean()
        (loss + other).backward()
        optimizer.step()
    else:
        step(data)
time.sleep(0.05)
"""


@needs_torch("2.12", "autograd raises its own error")
@pytest.mark.parametrize(
    ("earlier", "with_gradients"), [("pass", True), ("pass", False), ("model(data).mean().backward()", True)]
)
def test_one_extra_forward_pass_late_in_a_job_is_reported_at_its_line(tmp_path, earlier, with_gradients):
    source = PRELUDE + ONE_STEP_DIFFERS.format(earlier=earlier, with_gradients=with_gradients)
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.location) == ("buffer_overwritten", line_of("other = ", source))


# If a model has one buffer, gloo's thread keeps a view of it until that thread is next scheduled. This job keeps such a
# view on purpose, until the backward pass is running.
BROADCAST_KEEPS_A_VIEW = """\
import threading
class Late(torch.nn.parallel.DistributedDataParallel):
    def _sync_module_buffers(self, *arguments):
        super()._sync_module_buffers(*arguments)
        threading.Timer(0.02, [self.module.scale.view(-1)].clear).start()
class Scaled(torch.nn.Linear):
    def forward(self, inputs):
        self.scale.data.copy_(inputs.abs().max())
        return super().forward(inputs) / {divisor}
network = Scaled(4, 1)
network.register_buffer("scale", torch.ones(()))
network.weight.register_hook(lambda _: time.sleep(0.1))
model = Late(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data *= 1 + rank
for _ in range(3):
    loss = (model(data) + model(data)).mean()
    time.sleep({pause})
    loss.backward()
    optimizer.step()
time.sleep(0.05)
"""


@needs_torch("2.12", "autograd raises its own error")
@pytest.mark.parametrize(
    ("divisor", "pause", "rules"), [("self.scale", 0.1, ["buffer_overwritten"]), ("self.scale.clone()", 0, [])]
)
def test_a_view_kept_by_the_broadcast_is_not_mistaken_for_a_saved_tensor(tmp_path, divisor, pause, rules):
    report = report_on(tmp_path, PRELUDE + BROADCAST_KEEPS_A_VIEW.format(divisor=divisor, pause=pause))
    assert (report.job_status, [finding.rule for finding in report.findings]) == (0, rules)
