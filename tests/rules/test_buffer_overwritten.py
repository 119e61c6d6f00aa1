from importlib.metadata import version

import pytest
from rule_tools import PRELUDE, assert_matches_example, at, broken, findings, recording, report_on, run_and_get_finding

from ddprepro.catalog.versions import in_range
from ddprepro.probe.protocol import BufferOverwritten


@pytest.mark.quick
def test_each_line_is_one_finding():
    events = [(rank, BufferOverwritten(name, at(5))) for rank in (0, 1) for name in ("b", "a")]
    (finding,) = findings(recording(*events))
    assert (finding.case, finding.evidence) == ("double_forward_buffer", ["overwritten with rank 0's value: a, b"])


def test_a_real_job(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("double_forward_buffer"))
    if in_range(version("torch"), ">=2.12"):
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


@pytest.mark.skipif(in_range(version("torch"), "<2.12"), reason="autograd notices by itself")
@pytest.mark.parametrize(
    ("earlier", "with_gradients"), [("pass", True), ("pass", False), ("model(data).mean().backward()", True)]
)
def test_a_single_second_forward_late_in_a_job_is_found_at_its_own_line(tmp_path, earlier, with_gradients):
    source = PRELUDE + ONE_STEP_DIFFERS.format(earlier=earlier, with_gradients=with_gradients)
    finding = run_and_get_finding(tmp_path, source)
    line = source[: source.index("other = ")].count("\n") + 1
    assert (finding.rule, finding.location) == ("buffer_overwritten", f"train.py:{line}")


# gloo's thread holds a view of a lone buffer until it next gets a core. Here that always takes as long as backward.
LATE_TO_LET_GO = """\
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


@pytest.mark.skipif(in_range(version("torch"), "<2.12"), reason="autograd notices by itself")
@pytest.mark.parametrize(
    ("divisor", "pause", "rules"), [("self.scale", 0.1, ["buffer_overwritten"]), ("self.scale.clone()", 0, [])]
)
def test_the_broadcasts_own_hold_on_a_buffer_is_not_taken_for_a_graphs(tmp_path, divisor, pause, rules):
    report = report_on(tmp_path, PRELUDE + LATE_TO_LET_GO.format(divisor=divisor, pause=pause))
    assert (report.job_status, [finding.rule for finding in report.findings]) == (0, rules)
