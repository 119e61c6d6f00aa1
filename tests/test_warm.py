"""A warm start looks like a cold one, and says so when it does not."""

import json
import os
from pathlib import Path

import pytest
from builders import HEALTHY, JOBS, cases_of, script, write_case

from ddprepro.process.machine import can_mount_private_shm

LOOKS_AROUND = """
import gc, json, random, numpy, tempfile
assert gc.isenabled()
assert __name__ == "__main__" and __spec__ is None and sys.argv == ["fixed.py"]
assert sys.path[0] == os.getcwd() and not hasattr(torch, "touched") and not torch.cuda.is_initialized()
assert os.path.dirname(os.getcwd()) == tempfile.gettempdir()
assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(rank), "2")
torch.touched = True
sys.stderr.write(json.dumps([torch.initial_seed(), random.random(), numpy.random.rand()]) + "\\n")
"""
IN_A_KERNEL = """
import json, os, sys
knows_its_parent = os.environ["JPY_PARENT_PID"] == str(os.getppid())
print(json.dumps(["torch" in sys.modules, os.getsid(0) == os.getpid(), knows_its_parent]))
"""


@pytest.fixture(scope="module")
def outcome(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    write_case(folder / "warm", fixed=HEALTHY + LOOKS_AROUND)
    write_case(folder / "cold", fixed=HEALTHY + LOOKS_AROUND, top="cold = true")
    # These three do not fail as declared, and so each is run both warm and cold.
    write_case(folder / "spawning", broken=(JOBS / "spawns.py").read_text())
    write_case(folder / "cell", broken=IN_A_KERNEL, launcher="notebook")
    write_case(folder / "dying_kernel", broken="import os\nos.kill(os.getpid(), 9)", launcher="notebook")
    write_case(folder / "picky", broken="import sys\n'torch' in sys.modules or {}['no such setting']")
    return ddprepro("run-all", "--cases-dir", folder, "--json", "-", "--log-dir", tmp_path_factory.mktemp("logs"))


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_each_rank_is_a_fresh_process_with_its_own_seeds(outcome, start):
    fixed = script(cases_of(outcome)[start], "fixed")
    assert (fixed["outcome"], fixed["start"], fixed["warm_disagreement"]) == ("succeeded", start, None), fixed
    lines = Path(fixed["logs"][1]).read_text().splitlines()
    first, second = (json.loads(line) for line in lines if line[:2].strip("[").isdigit())
    assert all(one != other for one, other in zip(first, second, strict=True))


def warm_and_cold(outcome, name, stream="stdout"):
    broken = script(cases_of(outcome)[name], "broken")
    assert broken["warm_disagreement"] is None
    return [Path(broken["logs"][0]).with_name(f"{stem}.{stream}").read_text() for stem in ("broken-warm", "broken")]


def test_a_spawned_child_is_as_it_is_cold_but_for_having_torch(outcome):
    warm, cold = map(json.loads, warm_and_cold(outcome, "spawning"))
    assert warm["seen"] == cold["seen"]
    assert warm["seen"]["endings"] == {"exits": 7, "raises": 1, "aborts": -6, "terminated": -15, "killed": -9}
    assert not any(cold["has_torch"].values())
    assert {name for name, has in warm["has_torch"].items() if has} == {"plain", "grandchild"}


def test_a_kernel_is_as_it_is_cold_but_for_having_torch(outcome):
    assert warm_and_cold(outcome, "cell") == ["[true, true, true]\n", "[false, true, true]\n"]


def test_the_death_of_a_kernel_is_seen_warm_as_it_is_cold(outcome):
    assert all("the kernel died" in text for text in warm_and_cold(outcome, "dying_kernel", "stderr"))


@pytest.mark.skipif(not can_mount_private_shm(), reason="needs the right to make a mount namespace")
def test_a_warm_script_has_its_own_dev_shm(ddprepro, tmp_path):
    before = os.statvfs("/dev/shm").f_blocks
    measures = "import shutil\nassert shutil.disk_usage('/dev/shm').total == 3 * 2**20\n"
    case = write_case(tmp_path / "small", fixed=HEALTHY + measures, top='shm_size = "3m"')
    fixed = script(cases_of(ddprepro("run", case, "--json", "-"))["small"], "fixed")
    assert (fixed["outcome"], fixed["start"]) == ("succeeded", "warm")
    assert os.statvfs("/dev/shm").f_blocks == before


def test_a_disagreement_is_shown_and_cold_decides(outcome):
    case = cases_of(outcome)["picky"]
    assert case["verdict"] == "reproduced"
    assert "exit status 0" in script(case, "broken")["warm_disagreement"]
    assert "warm and cold disagree" in outcome.stderr
    assert "1 script differed between warm and cold" in outcome.stderr
