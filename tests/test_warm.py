"""A warm start looks like a cold one, and says so when it does not."""

import json
import os
from pathlib import Path

import pytest
from builders import HEALTHY, cases_of, script, write_case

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
SPAWNS = """
import gc, multiprocessing, sys
def child():
    was_imported = "torch" in sys.modules
    import torch
    print(was_imported, gc.isenabled(), gc.get_freeze_count() > 0)
if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    {}["no such setting"]
"""


@pytest.fixture(scope="module")
def outcome(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    write_case(folder / "warm", fixed=HEALTHY + LOOKS_AROUND)
    write_case(folder / "cold", fixed=HEALTHY + LOOKS_AROUND, top="cold = true")
    write_case(folder / "spawning", broken=SPAWNS)
    write_case(folder / "picky", broken="import sys\n'torch' in sys.modules or {}['no such setting']")
    return ddprepro("run-all", "--cases-dir", folder, "--json", "-", "--log-dir", tmp_path_factory.mktemp("logs"))


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_each_rank_is_a_fresh_process_with_its_own_seeds(outcome, start):
    fixed = script(cases_of(outcome)[start], "fixed")
    assert (fixed["outcome"], fixed["start"], fixed["warm_disagreement"]) == ("succeeded", start, None), fixed
    lines = Path(fixed["logs"][1]).read_text().splitlines()
    first, second = (json.loads(line) for line in lines if line[:2].strip("[").isdigit())
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_a_spawned_child_imports_torch_itself_and_collects_again_afterwards(outcome):
    broken = script(cases_of(outcome)["spawning"], "broken")
    assert (broken["outcome"], broken["start"]) == ("failed_as_declared", "warm")
    assert Path(broken["logs"][0]).read_text() == "False True True\n"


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
