"""What the probe does on a device: how often it makes the host wait, and what it allocates. These use the stand-in."""

import json

import pytest
from builders import FORKED, JOIN_ON_STAND_IN, job
from rule_tools import internal_errors, needs_stand_in, numbers_after, report_on, until_it_stalls

pytestmark = needs_stand_in
MODEL = (
    JOIN_ON_STAND_IN
    + """\
buffer_differs = False
class Scaled(torch.nn.Sequential):
    def forward(self, inputs):
        if buffer_differs:
            self.scale = inputs.abs().max()
        return super().forward(inputs) * self.scale
torch.manual_seed(rank)
network = Scaled(*(torch.nn.Linear(2, 2) for _ in range(5)))
network.register_buffer("scale", torch.ones(()))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
def step(factor=1):
    optimizer.zero_grad()
    (model(torch.randn(4, 2)) + model(torch.randn(4, 2))).mul(factor).sum().backward()
    assert not stand_in_device.probe_storages_from_backward
    optimizer.step()
"""
)
COUNTS_WAITS = """\
waits = []
for number in range(1, 50):
    stand_in_device.module.is_capturing = number == 40
    step()
    assert bool(stand_in_device.probe_operators) != (number == 40), (number, stand_in_device.probe_operators)
    waits.append(len(stand_in_device.probe_waits))
    stand_in_device.probe_operators.clear()
    stand_in_device.probe_waits.clear()
dist.destroy_process_group()
if rank == 0:
    print([*waits, len(stand_in_device.probe_waits)])
"""


def test_one_wait_in_a_checked_step_and_at_the_end_and_no_work_during_a_capture(check, tmp_path):
    result = check(*FORKED, job(tmp_path, MODEL + COUNTS_WAITS))
    assert result.cases == [], result.stderr
    assert json.loads(result.stdout) == [int(step <= 32 or step == 48) for step in range(1, 50)] + [1]
    assert internal_errors(result.report["not_checked"]) == []


def test_nothing_is_kept_from_a_forward_pass_that_runs_inside_a_backward_pass(tmp_path):
    source = """\
from torch.utils.checkpoint import checkpoint
for _ in range(3):
    checkpoint(model, torch.randn(4, 2, requires_grad=True), use_reentrant=True).sum().backward()
    assert not stand_in_device.probe_storages_from_backward
    optimizer.step()
"""
    assert report_on(tmp_path, MODEL + source).returncode == 0


LATE_NAN = "for number in range(1, 38):\n    step(float('nan') if (rank, number) == (1, 36) else 1)\n"


@pytest.mark.parametrize(
    ("ending", "options"),
    [("del model, network, optimizer\n", {}), ("dist.barrier()\n1 / (1 - rank)\n", {}), ("step()\n", {"steps": 37})],
    ids=["the model is freed", "an exception", "--steps"],
)
def test_a_nan_after_the_last_checked_step_is_found_however_the_job_ends(tmp_path, ending, options):
    source = MODEL + LATE_NAN + ending
    finding = report_on(tmp_path, source, **options).findings[-1]
    assert (finding.rule, numbers_after("step", finding), finding.suspect_ranks) == ("non_finite", {36}, [1])


def test_a_late_nan_in_the_loss_that_reaches_no_weight_is_not_a_finding(tmp_path):
    source = MODEL.replace(".mul(factor)", ".add(factor)") + LATE_NAN
    assert report_on(tmp_path, source).findings == []


def test_a_nan_gradient_is_traced_to_its_rank(tmp_path):
    source = MODEL + "(model(torch.ones(2)) * rank).pow(2).sum().sqrt().backward()\noptimizer.step()\n"
    (finding,) = report_on(tmp_path, source).findings
    assert (finding.suspect_ranks, "gradients" in finding.evidence[-1]) == ([0], True)


def test_a_buffer_that_is_overwritten_after_the_last_checked_step_is_found(tmp_path):
    source = MODEL + "for number in range(1, 38):\n    buffer_differs = number == 36\n    step()\n"
    assert [finding.rule for finding in report_on(tmp_path, source).findings] == ["buffer_overwritten"]


@pytest.mark.parametrize("query", ["False", "torch.empty(-1)"], ids=["hangs", "has failed"])
def test_the_job_still_exits_if_its_device_does_not_respond(tmp_path, query):
    stream = f"import types\ntorch.standin.current_stream = lambda _: types.SimpleNamespace(query=lambda: {query})\n"
    report = report_on(tmp_path, MODEL + stream + LATE_NAN)
    assert (report.returncode, report.findings) == (0, [])
    assert any("did not respond" in reason for reason in report.not_checked)


def test_another_native_thread_is_not_taken_for_the_autograd_thread(tmp_path):
    source = """\
import _thread
_thread.start_new_thread(lambda: time.sleep(600), ())
time.sleep(2)
outputs = model(torch.ones(2))
time.sleep(600 * rank)
outputs.sum().backward()
"""
    _, finding = until_it_stalls(tmp_path, MODEL + source)
    assert finding.suspect_ranks == [1]
    assert finding.evidence[0].startswith("rank 0 in backward")
