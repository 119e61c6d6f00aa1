"""Tests that a warm start behaves like a cold start, and that ddprepro reports it when they differ."""

import json
import os
from pathlib import Path

import pytest
from builders import HEALTHY, JOBS, cases_of, script, write_case

from ddprepro.process.machine import can_mount_private_shm

CHECK_PROCESS_STATE = """
import gc, json, random, numpy, tempfile
assert gc.isenabled()
assert __name__ == "__main__" and __spec__ is None and sys.argv == ["fixed.py"]
assert sys.path[0] == os.getcwd() and not hasattr(torch, "touched") and not torch.cuda.is_initialized()
assert os.path.dirname(os.getcwd()) == tempfile.gettempdir()
assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(rank), "2")
torch.touched = True
sys.stderr.write(json.dumps([torch.initial_seed(), random.random(), numpy.random.rand()]) + "\\n")
"""
PRINT_KERNEL_STATE = """
import json, os, sys
knows_its_parent = os.environ["JPY_PARENT_PID"] == str(os.getppid())
print(json.dumps(["torch" in sys.modules, os.getsid(0) == os.getpid(), knows_its_parent]))
"""


@pytest.fixture(scope="module")
def run_all(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    write_case(folder / "warm", fixed=HEALTHY + CHECK_PROCESS_STATE)
    write_case(folder / "cold", fixed=HEALTHY + CHECK_PROCESS_STATE, top="cold = true")
    # These three do not fail as declared, so each runs with both a warm and a cold start.
    write_case(folder / "spawning", broken=(JOBS / "spawns.py").read_text())
    write_case(folder / "cell", broken=PRINT_KERNEL_STATE, launcher="notebook")
    write_case(folder / "killed_kernel", broken="import os\nos.kill(os.getpid(), 9)", launcher="notebook")
    write_case(folder / "differs_when_warm", broken="import sys\n'torch' in sys.modules or {}['no such setting']")
    return ddprepro("run-all", "--cases-dir", folder, "--json", "-", "--log-dir", tmp_path_factory.mktemp("logs"))


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_each_rank_is_a_fresh_process_with_its_own_seeds(run_all, start):
    fixed = script(cases_of(run_all)[start], "fixed")
    assert (fixed["outcome"], fixed["start"], fixed["warm_disagreement"]) == ("succeeded", start, None), fixed
    lines = Path(fixed["logs"][1]).read_text().splitlines()
    first, second = (json.loads(line) for line in lines if line[:2].strip("[").isdigit())
    assert all(first_value != second_value for first_value, second_value in zip(first, second, strict=True))


def warm_and_cold_logs(run_all, name, stream="stdout"):
    broken = script(cases_of(run_all)[name], "broken")
    assert broken["warm_disagreement"] is None
    return [Path(broken["logs"][0]).with_name(f"{stem}.{stream}").read_text() for stem in ("broken-warm", "broken")]


def test_a_warm_spawned_child_differs_only_in_having_imported_torch(run_all):
    warm, cold = map(json.loads, warm_and_cold_logs(run_all, "spawning"))
    assert warm["seen"] == cold["seen"]
    assert warm["seen"]["endings"] == {"exits": 7, "raises": 1, "aborts": -6, "terminated": -15, "killed": -9}
    assert not any(cold["has_torch"].values())
    assert {name for name, has in warm["has_torch"].items() if has} == {"plain", "grandchild"}


def test_a_warm_kernel_differs_only_in_having_imported_torch(run_all):
    assert warm_and_cold_logs(run_all, "cell") == ["[true, true, true]\n", "[false, true, true]\n"]


def test_a_killed_kernel_is_detected_in_warm_and_cold_starts(run_all):
    assert all("the kernel died" in text for text in warm_and_cold_logs(run_all, "killed_kernel", "stderr"))


@pytest.mark.skipif(not can_mount_private_shm(), reason="needs permission to create a mount namespace")
def test_a_warm_script_has_its_own_dev_shm(ddprepro, tmp_path):
    before = os.statvfs("/dev/shm").f_blocks
    check_size = "import shutil\nassert shutil.disk_usage('/dev/shm').total == 3 * 2**20\n"
    case = write_case(tmp_path / "small", fixed=HEALTHY + check_size, top='shm_size = "3m"')
    fixed = script(cases_of(ddprepro("run", case, "--json", "-"))["small"], "fixed")
    assert (fixed["outcome"], fixed["start"]) == ("succeeded", "warm")
    assert os.statvfs("/dev/shm").f_blocks == before


def test_the_cold_start_decides_if_warm_and_cold_starts_differ(run_all):
    case = cases_of(run_all)["differs_when_warm"]
    assert case["verdict"] == "reproduced"
    assert "exit status 0" in script(case, "broken")["warm_disagreement"]
    assert "Warm start" in run_all.stderr
    assert "1 script differed" in run_all.stderr
