"""The probe runs none of a job's code, reads no tensor that has no data, and lets torch.compile do as it would."""

import subprocess
import sys

import pytest
from builders import FORKED, JOBS, job
from rule_tools import PRELUDE, SHARDED, report_on

HEALTHY = JOBS / "healthy"


def assert_prints_the_same(check, folder, *command):
    alone = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    checked = check(*command)
    assert (checked.cases, checked.stdout) == ([], alone.stdout), checked.stderr
    assert alone.stdout and "the probe failed" not in checked.stderr
    return checked


def test_none_of_the_job_s_code_is_run(check, tmp_path):
    checked = assert_prints_the_same(check, tmp_path, *FORKED, HEALTHY / "traps.py")
    assert {"samples across ranks", "parameters across ranks, at 8 steps"} <= set(checked.report["checked"])


@pytest.mark.parametrize("arguments", [[], ["may_break"]], ids=["fullgraph", "default"])
def test_a_hand_written_optimizer_compiles_to_the_same_graph(check, tmp_path, arguments):
    checked = assert_prints_the_same(check, tmp_path, *FORKED, HEALTHY / "full_graph.py", *arguments)
    assert "parameters across ranks, at 10 steps" in checked.report["checked"]


def test_steps_inside_a_full_graph_are_counted_and_checked(check):
    result = check(*FORKED, HEALTHY / "full_graph.py", "faulty", flags=["--steps=4"])
    assert [finding["rule"] for finding in result.report["findings"]] == ["hyperparameters_differ"]
    assert (result.report["ending"], len(result.stdout.splitlines())) == ("steps", 1)


@pytest.mark.parametrize(
    "source",
    [
        "probe.sum_of_bits(None)",
        "torch.compile(lambda x: probe.sum_of_bits(x) + 1, fullgraph=True, backend='eager')(torch.ones(1))",
    ],
    ids=["raised", "traced"],
)
def test_an_error_from_the_probe_is_not_the_user_s_finding(ddprepro, tmp_path, source):
    script = job(tmp_path, f"import sys, torch\nprobe = sys.modules['ddprepro_probe.checksums']\n{source}")
    result = ddprepro("check", "--", sys.executable, script, cwd=tmp_path)
    assert result.returncode == 2 and "job_failed" not in result.stderr
    assert "an error in ddprepro's probe ended the job" in result.stderr


def test_parameters_that_fsdp_has_freed_are_not_read(tmp_path):
    source = SHARDED.replace("optimizer = ", "model(data)\noptimizer = ") + "for _ in range(3): step(data[rank::2])"
    report = report_on(tmp_path, source)
    assert (report.findings, report.returncode) == ([], 0), report.stderr
    assert any("storage is freed" in line for line in report.not_checked)


def test_no_other_freed_tensor_is_read(tmp_path):
    source = """\
def freed(*shape):
    tensor = torch.ones(shape)
    tensor.untyped_storage().resize_(0)
    return tensor
class Data(list):
    pass
class Network(torch.nn.Linear):
    def forward(self, inputs, _):
        return super().forward(inputs)
network = Network(4, 1)
model = torch.nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
network.register_buffer("offloaded", freed(4096))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
optimizer.state[network.weight]["offloaded"] = freed(4096)
optimizer.defaults["scale"] = optimizer.param_groups[0]["scale"] = freed()
optimizer.register_step_post_hook(lambda *_: network.bias.grad.untyped_storage().resize_(0).size() or None)
rows = Data(data[rank::2])
rows.cache = freed(32, 128)
for inputs, extra in DataLoader(rows, 8, collate_fn=lambda batch: (torch.stack(batch), freed(8, 128))):
    optimizer.zero_grad()
    model(inputs, extra).pow(2).mean().backward()
    optimizer.step()
"""
    report = report_on(tmp_path, PRELUDE + source)
    assert (report.findings, report.returncode) == ([], 0), report.stderr
    assert "parameters across ranks, at 4 steps" in report.checked
