import pytest
from builders import FORKED, JOIN
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    findings,
    rules_and_cases,
    stalled_recording,
    until_it_stalls,
    wait,
)

from ddprepro import api

HELD_UP = wait(0, "barrier", 9), wait(1, None, 5)


@pytest.mark.quick
def test_the_rank_outside_any_collective_is_named():
    (finding,) = findings(stalled_recording(*HELD_UP))
    assert (finding.rule, finding.location) == ("stalled", "train.py:5")
    assert finding.evidence[-1] == "the others wait for rank 1, outside any collective"


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["timeout", "interrupted", "exit"])
def test_a_job_that_is_ended_in_a_short_stall_has_a_finding(ending):
    assert rules_and_cases(stalled_recording(*HELD_UP, seconds=7, ending=ending, returncode=-6)) == [("stalled", None)]


@pytest.mark.quick
@pytest.mark.parametrize(("seconds", "advised"), [(90, ["stalled"]), (7, [])])
def test_a_stall_that_ends_is_no_finding(seconds, advised):
    recorded = stalled_recording(*HELD_UP, seconds=seconds, is_over=True, ending="exit", returncode=0)
    assert (findings(recorded), [one.rule for one in advice(recorded)]) == ([], advised)


def test_a_real_worker_that_blocks(tmp_path):
    loop = """\
class Samples(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        time.sleep(600 * (rank == 1 and index == 20))
        return data[index] + rank
for inputs in DataLoader(Samples(data), 8, num_workers=1, multiprocessing_context="fork"):
    step(inputs)
"""
    notice, finding = until_it_stalls(tmp_path, PRELUDE + loop)
    assert "likely cause: stalled at train.py:15" in notice
    assert_matches_example(finding)


def test_a_real_rank_that_never_reaches_init_process_group(tmp_path):
    _, finding = until_it_stalls(tmp_path, "import os, time\ntime.sleep(600 * int(os.environ['RANK']))\n" + JOIN)
    assert finding.rule == "stalled"
    assert finding.evidence[0].startswith("rank 0 in init_process_group at train.py:6")
    assert "rank 1" in finding.evidence[-1]


def test_a_real_long_save_is_advice_and_is_said_once(tmp_path):
    source = "step(data[rank::2])\nif rank == 0:\n    time.sleep(9)\nfor _ in range(9):\n    dist.barrier()\n"
    (tmp_path / "train.py").write_text(PRELUDE + source)
    notices = []
    report = api.check([*FORKED, "train.py"], cwd=tmp_path, stall=4, notify=notices.append)
    assert (report.findings, [(one.rule, one.location) for one in report.advice]) == ([], [("stalled", "train.py:15")])
    assert sum("train.py:15" in notice for notice in notices) == 1
