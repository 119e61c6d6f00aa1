"""Tests of `ddprepro check` on real jobs. rules/ tests each rule, and `make check-catalog` tries every case."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from builders import CLI, FINISH, FORKED, JOBS, JOIN, ROOT, TORCHRUN, TRAIN, is_alive, job, started, wait_until
from rule_tools import PRELUDE, internal_errors, numbers_after

from ddprepro.check.rules import find_rule


def coverage_of(rule, result):
    """Return the item of a report's `checked` that is for the check of this rule."""
    (line,) = (line for line in result.report["checked"] if line.partition(" (")[0] == find_rule(rule).checks)
    return line


def test_a_finding_under_torchrun_has_its_rule_its_case_and_its_fix(check, tmp_path):
    result = check(*TORCHRUN, job(tmp_path, (ROOT / "cases" / "unused_parameters" / "broken.py").read_text()))
    (finding,) = result.report["findings"]
    assert (finding["rule"], finding["case"], result.report["advice"]) == ("parameters_unused", "unused_parameters", [])
    assert f"parameters_unused at {finding['location']}" in result.stderr
    assert f"  Fix: {finding['fix']}\n  More: ddprepro explain unused_parameters" in result.stderr


def test_correct_but_unusual_code_is_clean(check):
    result = check(*FORKED, JOBS / "unusual.py")
    assert (result.cases, result.report["returncode"]) == ([], 0), result.stderr
    assert internal_errors(result.report["not_checked"]) == []
    assert coverage_of("same_samples", result)


@pytest.mark.parametrize(
    "variants",
    [
        "sharpness_aware gradients_averaged_by_hand local_sgd steps_that_the_scaler_skips inputs_that_are_optimized",
        "weighted_sampling oversampling batches_that_must_not_be_looked_into tensor_parallel_by_hand",
        "slices_of_one_loader pipeline",
        "a_small_shared_loader_beside_the_main_one a_whole_graph_that_builds_a_module tensor_parallel",
    ],
)
def test_correct_training_that_looks_like_a_silent_bug_has_no_finding(check, variants):
    result = check(*FORKED, JOBS / "look_alikes.py", *variants.split())
    assert (result.report["findings"], result.report["advice"], result.report["returncode"]) == ([], [], 0), (
        result.stderr
    )
    assert internal_errors(result.report["not_checked"]) == []


def test_a_different_model_on_each_rank_is_clean_if_its_rule_is_ignored(check, tmp_path):
    source = PRELUDE.replace("torch.nn.parallel.DistributedDataParallel", "").replace("0.1", "0.1 + rank")
    command = [*FORKED, job(tmp_path, source + "for inputs in DataLoader(data, 8): step(inputs + rank)")]
    result = check(*command, flags=["--ignore=parameters_outside_ddp"])
    assert (result.cases, result.report["advice"]) == ([], [])


def test_a_location_in_a_notebook_names_the_cell(check, tmp_path):
    cells = [
        "import torch, torch.multiprocessing",
        "def run(rank):\n"
        f"    torch.distributed.init_process_group('gloo', 'file://{tmp_path}/store', rank=rank, world_size=2)\n"
        "    torch.save(rank, 'model.pt')\n    torch.distributed.barrier()",
        "torch.multiprocessing.start_processes(run, nprocs=2, start_method='fork')",
        "pass\n{}['key']",
    ]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path / "train.ipynb"
    )
    result = check(Path(sys.executable).with_name("jupyter"), "execute", tmp_path / "train.ipynb")
    assert {finding["rule"]: finding["location"] for finding in result.report["findings"]} == {
        "job_failed": "Cell In[4], line 2",
        "same_file_written": "Cell In[2], line 3",
    }


@pytest.mark.parametrize(
    ("command", "planted"),
    [
        ([sys.executable, JOBS / "with_lightning.py"], ("parameters_unused", "unused_parameters")),
        ([*TORCHRUN, JOBS / "with_accelerate.py"], ("same_samples", "missing_sampler")),
    ],
    ids=["lightning", "accelerate"],
)
def test_a_framework_job_has_a_finding_only_with_a_planted_bug(check, command, planted):
    clean = check(*command)
    assert clean.cases == [], clean.stderr
    assert coverage_of("parameters_differ", clean) and coverage_of("same_samples", clean)
    (finding,) = check(*command, "faulty").report["findings"]
    assert (finding["rule"], finding["case"]) == planted
    if finding["rule"] == "parameters_unused":
        (evidence,) = finding["evidence"]
        assert re.findall(r"\w+\.(?:weight|bias)", evidence) == ["spare_head.weight", "spare_head.bias"]


@pytest.mark.parametrize("compiled", [[], ["compiled"]], ids=["eager", "compiled"])
def test_the_weights_are_bit_identical(check, compiled):
    command = [*FORKED, JOBS / "convnet.py", "40", *compiled]
    plain = subprocess.run(command, capture_output=True, text=True, check=True)
    checked = check(*command)
    assert checked.cases == []
    assert checked.stdout.split()[:2] == plain.stdout.split()[:2] != []


def test_steps_ends_a_long_job_cleanly(check):
    result = check(*TORCHRUN, JOBS / "convnet.py", "100000000", flags=["--steps=3"])
    assert (result.cases, result.report["ending"], result.report["returncode"]) == ([], "steps", None)
    assert numbers_after("at", coverage_of("parameters_differ", result)) == {3}
    assert "Traceback" not in result.stderr


def test_an_error_in_the_probe_is_reported_as_not_checked(check, tmp_path):
    sabotage = "torch.Tensor.element_size = None\n"
    result = check(*FORKED, job(tmp_path, JOIN + TRAIN.replace("optimizer.step", sabotage + "optimizer.step") + FINISH))
    assert (result.cases, result.report["returncode"]) == ([], 0)
    assert any("parameters: " in error for error in internal_errors(result.report["not_checked"]))
    assert "parameters_differ" in result.report["unchecked_rules"]


def test_a_stack_snapshot_that_cannot_be_read_does_not_end_the_job(check):
    corrupt = "import os, time; open(os.environ['DDPREPRO_EVIDENCE'] + '/1.stack', 'w').write('[1]'); time.sleep(3)"
    result = check(sys.executable, "-c", corrupt + "; print('finished')")
    assert (result.cases, result.stdout) == ([], "finished\n")
    assert any("stacks: " in error for error in internal_errors(result.report["not_checked"]))


def test_the_command_keeps_its_input_and_output(check):
    result = check(
        sys.executable, "-c", "import sys; print(input()[::-1]); sys.stderr.write('[red]aside')", input="abc"
    )
    assert result.stdout == "cba\n"
    assert result.stderr.startswith("[red]aside")
    assert "No process group" in result.stderr


def test_standard_output_has_only_the_json(ddprepro):
    result = ddprepro("check", "--json", "-", "--", "echo", "hello")
    assert json.loads(result.stdout)["checked"] == []
    assert result.stderr.startswith("hello")
    assert "PYTHONPATH" in result.stderr


@pytest.mark.parametrize(("code", "shown"), [("1 / 0", "ZeroDivisionError"), ("exit(3)", "status 3")])
def test_an_unknown_failure_is_not_clean(check, code, shown):
    result = check(sys.executable, "-c", code)
    assert result.cases == [None]
    assert shown in result.report["findings"][0]["message"]


def test_timeout_stops_the_job(check):
    assert check("sleep", "600", flags=["--timeout=0.5"]).report["ending"] == "timeout"


def test_sigterm_reaches_the_job_and_leaves_nothing(tmp_path):
    code = "import signal, time; signal.signal(15, lambda *_: exit(print('saved')))\n"
    code += "print('ready', flush=True); time.sleep(600)"
    with started([*CLI, "check", "--", sys.executable, "-c", code]) as harness:
        assert harness.stdout.readline() == "ready\n"
        descendants = psutil.Process(harness.pid).children(recursive=True)
        harness.send_signal(signal.SIGTERM)
        assert (harness.stdout.read(), harness.wait()) == ("saved\n", 130)
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=30)
