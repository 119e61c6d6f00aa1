"""Tests for the stalled rule."""

import pytest
from builders import FORKED, JOIN
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    findings,
    ranks_in,
    rules_and_cases,
    stalled_recording,
    until_it_stalls,
    wait,
)

from ddprepro import api

RANK_1_STRAGGLES = wait(0, "barrier", 9), wait(1, None, 5)


@pytest.mark.quick
def test_the_straggler_is_named():
    (finding,) = findings(stalled_recording(*RANK_1_STRAGGLES))
    assert (finding.rule, finding.location) == ("stalled", "train.py:5")
    assert ranks_in(finding.evidence[-1]) == {1}


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["timeout", "interrupted", "exit"])
def test_short_stall_is_a_finding_if_the_job_is_stopped_during_it(ending):
    recorded = stalled_recording(*RANK_1_STRAGGLES, seconds=7, ending=ending, returncode=-6)
    assert rules_and_cases(recorded) == [("stalled", None)]


@pytest.mark.quick
@pytest.mark.parametrize(("seconds", "advised"), [(90, ["stalled"]), (7, [])])
def test_stall_that_the_job_recovers_from_is_not_a_finding(seconds, advised):
    recorded = stalled_recording(*RANK_1_STRAGGLES, seconds=seconds, is_over=True, ending="exit", returncode=0)
    assert (findings(recorded), [item.rule for item in advice(recorded)]) == ([], advised)


def test_real_blocked_dataloader_worker(tmp_path):
    loop = """\
class Samples(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        time.sleep(600 * (rank == 1 and index == 20))
        return data[index] + rank
for inputs in DataLoader(Samples(data), 8, num_workers=1, multiprocessing_context="fork"):
    step(inputs)
"""
    notice, finding = until_it_stalls(tmp_path, PRELUDE + loop)
    assert "stalled at train.py:15" in notice
    assert (finding.rule, finding.location) == ("stalled", "train.py:15")
    assert (ranks_in(finding), ranks_in(finding.evidence[-1])) == ({0, 1}, {1})
    assert_matches_example(finding)


def test_real_rank_that_never_reaches_init_process_group(tmp_path):
    _, finding = until_it_stalls(tmp_path, "import os, time\ntime.sleep(600 * int(os.environ['RANK']))\n" + JOIN)
    assert finding.rule == "stalled"
    assert finding.evidence[0].startswith("rank 0 in init_process_group at train.py:6")
    assert ranks_in(finding.evidence[-1]) == {1}


def test_real_slow_save_is_advice_and_is_printed_once(tmp_path):
    source = "step(data[rank::2])\nif rank == 0:\n    time.sleep(9)\nfor _ in range(9):\n    dist.barrier()\n"
    (tmp_path / "train.py").write_text(PRELUDE + source)
    notices = []
    report = api.check([*FORKED, "train.py"], cwd=tmp_path, stall=4, notify=notices.append)
    assert report.findings == []
    assert [(item.rule, item.location) for item in report.advice] == [("stalled", "train.py:15")]
    assert sum("train.py:15" in notice for notice in notices) == 1
