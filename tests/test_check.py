"""`ddprepro check` on real jobs. `make check-catalog` does the same for every case."""

import json
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest
from builders import CLI, FINISH, JOBS, JOIN, ROOT, TORCHRUN, TRAIN, is_alive, job, started, wait_until

from ddprepro.catalog.versions import in_range


def test_paths_to_every_unpicklable_object(check):
    result = check(sys.executable, JOBS / "unpicklable.py")
    messages = {finding["case"]: finding["message"].partition(", so")[0] for finding in result.report["findings"]}
    assert messages == {
        "summary_writer": "args[1]['tensorboard'] is a SummaryWriter, which holds a lock",
        "spectral_norm": "self.model.conv1 is parametrized",
        "local_function_pickle": "args[1]['schedule'] is <lambda>, which has no importable name",
    }
    assert "dropped" not in result.stderr
    assert all(re.search(r"unpicklable.py:\d+$", finding["location"]) for finding in result.report["findings"])
    assert any("too many" in line for line in result.report["not_checked"])


def test_an_object_with_no_path_is_named_by_its_holder(check):
    code = "import collections, multiprocessing as mp; counts = collections.defaultdict(lambda: 0)\n"
    result = check(sys.executable, "-c", code + "mp.get_context('spawn').Process(args=(counts,)).start()")
    assert result.report["findings"][0]["message"].startswith("args[0] is a defaultdict, which holds <lambda>")


@pytest.mark.parametrize(
    ("case", "evidence"),
    [
        ("unused_parameters", "got no gradient: classification.weight, classification.bias"),
        ("rank0_validation", "rank 0 in DDP.forward at"),
        ("early_stop_one_rank", "left the training loop first: at job.py:34"),
        ("late_parameters", "frozen or absent when DDP was built"),
        ("missing_set_epoch", "the same order in all 3 training epochs"),
        ("sampler_replicas", "splits the data 4 ways"),
    ],
)
def test_a_case_is_named_with_its_evidence(check, tmp_path, case, evidence):
    result = check(*TORCHRUN, job(tmp_path, (ROOT / "cases" / case / "broken.py").read_text()))
    assert result.cases == [case]
    assert evidence in result.stderr
    assert result.report["findings"][0]["location"].startswith("job.py:")
    assert result.report["findings"][0]["fix"]


def test_ranks_that_all_wait_on_one_line(check, tmp_path):
    result = check(*TORCHRUN, job(tmp_path, JOIN + "dist.recv(torch.ones(1), 1 - rank)"))
    assert (result.cases, result.report["ending"]) == ([None], "deadlock")
    assert "ranks 0-1 in recv at job.py:6" in result.stderr


def test_a_rank_that_leaves_early_is_named(check, tmp_path):
    result = check(*TORCHRUN, job(tmp_path, JOIN + TRAIN + "dist.barrier()\nos._exit(0) if rank else dist.barrier()"))
    assert result.cases == [None]
    assert "rank 1 ended with exit status 0 while this one still needed it" in result.stderr


def test_a_new_sampler_in_each_epoch_repeats_its_order(check, tmp_path):
    epochs = """\
from torch.utils.data import DataLoader, DistributedSampler
data = torch.arange(64.0).reshape(32, 2)
for _ in range(3):
    for inputs in DataLoader(data, 4, sampler=DistributedSampler(data)):
        model(inputs).sum().backward()
        optimizer.step()
del model
"""
    result = check(*TORCHRUN, job(tmp_path, JOIN + TRAIN.replace("del model\n", epochs) + FINISH))
    assert result.cases == ["missing_set_epoch"]


def test_an_overwritten_buffer(check):
    result = check(*TORCHRUN, ROOT / "cases" / "double_forward_buffer" / "broken.py")
    if in_range(version("torch"), ">=2.12"):
        assert result.cases == ["double_forward_buffer"]
        assert "overwritten with rank 0's value: scale" in result.stderr
    else:
        assert "modified by an inplace operation" in result.report["findings"][0]["message"]


def test_correct_but_unusual_code_is_clean(check):
    result = check(*TORCHRUN, JOBS / "unusual.py")
    assert (result.cases, result.report["returncode"]) == ([], 0), result.stderr
    assert "the probe failed" not in result.stderr
    assert "samples across ranks" in result.report["checked"]


@pytest.mark.parametrize(
    ("command", "planted"),
    [
        ([sys.executable, JOBS / "with_lightning.py"], "unused_parameters"),
        ([*TORCHRUN, JOBS / "with_accelerate.py"], "missing_sampler"),
    ],
    ids=["lightning", "accelerate"],
)
def test_frameworks(check, command, planted):
    clean = check(*command)
    assert clean.cases == [], clean.stderr
    assert any(line.startswith("parameters across ranks") for line in clean.report["checked"])
    assert "samples across ranks" in clean.report["checked"]
    assert check(*command, "faulty").cases == [planted]


def test_the_weights_are_bit_identical(check):
    command = [*TORCHRUN, JOBS / "convnet.py", "40"]
    plain = subprocess.run(command, capture_output=True, text=True, check=True)
    checked = check(*command)
    assert checked.cases == []
    assert checked.stdout.split()[:2] == plain.stdout.split()[:2] != []


def test_steps_ends_a_long_job_cleanly(check):
    result = check(*TORCHRUN, JOBS / "convnet.py", "100000000", flags=["--steps=3"])
    assert (result.cases, result.report["ending"], result.report["returncode"]) == ([], "steps", 0)
    assert "parameters across ranks, at 3 steps" in result.report["checked"]
    assert "Traceback" not in result.stderr


def test_a_fault_in_the_probe_is_a_check_not_made(check, tmp_path):
    sabotage = "torch.Tensor.element_size = None\n"
    result = check(
        *TORCHRUN, job(tmp_path, JOIN + TRAIN.replace("optimizer.step", sabotage + "optimizer.step") + FINISH)
    )
    assert (result.cases, result.report["returncode"]) == ([], 0)
    assert any(line.startswith("parameters: the probe failed") for line in result.report["not_checked"])


def test_a_sample_that_cannot_be_read_does_not_end_the_job(check):
    spoil = "import os, time; open(os.environ['DDPREPRO_EVIDENCE'] + '/1.stack', 'w').write('[1]'); time.sleep(3)"
    result = check(sys.executable, "-c", spoil + "; print('finished')")
    assert (result.cases, result.stdout) == ([], "finished\n")
    assert any(line.startswith("stacks: the probe failed") for line in result.report["not_checked"])


def test_input_and_output_are_the_commands_own(check):
    result = check(
        sys.executable, "-c", "import sys; print(input()[::-1]); sys.stderr.write('[red]aside')", input="abc"
    )
    assert result.stdout == "cba\n"
    assert result.stderr.startswith("[red]aside")
    assert "no process group was started" in result.stderr


def test_json_on_standard_output_stands_alone(ddprepro):
    result = ddprepro("check", "--json", "-", "--", "echo", "hello")
    assert json.loads(result.stdout)["checked"] == []
    assert result.stderr.startswith("hello")
    assert "the probe never loaded" in result.stderr


@pytest.mark.parametrize(("code", "shown"), [("1 / 0", "ZeroDivisionError"), ("exit(3)", "exit status 3")])
def test_an_unknown_failure_is_not_clean(check, code, shown):
    result = check(sys.executable, "-c", code)
    assert result.cases == [None]
    assert shown in result.report["findings"][0]["message"]


def test_a_time_limit(check):
    assert check("sleep", "600", flags=["--timeout=0.5"]).report["ending"] == "timeout"


def test_sigterm_reaches_the_job_and_leaves_nothing(tmp_path):
    code = "import signal, time; signal.signal(15, lambda *_: exit(print('saved')))\n"
    code += "print('ready', flush=True); time.sleep(600)"
    with started([*CLI, "check", "--", sys.executable, "-c", code]) as harness:
        assert harness.stdout.readline() == "ready\n"
        family = psutil.Process(harness.pid).children(recursive=True)
        harness.send_signal(signal.SIGTERM)
        assert (harness.stdout.read(), harness.wait()) == ("saved\n", 130)
    wait_until(lambda: not any(map(is_alive, family)), seconds=30)
