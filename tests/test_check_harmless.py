"""The probe runs none of a job's code, reads no tensor that has no data, and lets torch.compile do as it would."""

import re
import subprocess

import pytest
from builders import FORKED, JOB_PYTHON, JOBS, job
from rule_tools import PRELUDE, SHARDED, internal_errors, needs_fsdp2, needs_torch, report_on

from ddprepro.check.rules import find_rule

HEALTHY = JOBS / "healthy"


def assert_prints_the_same(check, folder, *command):
    alone = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    checked = check(*command)
    assert (checked.cases, checked.stdout) == ([], alone.stdout), checked.stderr
    assert alone.stdout and internal_errors(checked.report["not_checked"]) == []
    return checked


def steps_compared(checked):
    (line,) = (line for line in checked if line.startswith(find_rule("parameters_differ").checks))
    return int(re.search(r"\d+", line)[0])


@needs_torch("2.11", "this job fails even without check")
def test_none_of_the_job_s_code_is_run(check, tmp_path):
    checked = assert_prints_the_same(check, tmp_path, *FORKED, HEALTHY / "traps.py")
    assert "same_samples" not in checked.report["unchecked_rules"]
    assert steps_compared(checked.report["checked"]) == 8


@pytest.mark.parametrize("arguments", [[], ["may_break"]], ids=["fullgraph", "default"])
@needs_torch("2.11", "this job may not compile even without check")
def test_a_hand_written_optimizer_compiles_to_the_same_graph(check, tmp_path, arguments):
    checked = assert_prints_the_same(check, tmp_path, *FORKED, HEALTHY / "full_graph.py", *arguments)
    assert steps_compared(checked.report["checked"]) == 10


@needs_torch("2.11", "this job may not compile even without check")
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
    result = ddprepro("check", "--", JOB_PYTHON, script, cwd=tmp_path)
    assert result.returncode == 2 and "job_failed" not in result.stderr
    assert "probe" in result.stderr


@needs_fsdp2
def test_parameters_that_fsdp_has_freed_are_not_read(tmp_path):
    source = SHARDED.replace("optimizer = ", "model(data)\noptimizer = ") + "for _ in range(3): step(data[rank::2])"
    report = report_on(tmp_path, source)
    assert ([finding.case for finding in report.findings], report.returncode) == (["fsdp_stale_optimizer"], 0), (
        report.stderr
    )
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
    assert steps_compared(report.checked) == 4
