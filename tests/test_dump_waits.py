"""`diagnose` follows the waits in Flight Recorder dumps to the ranks that hold the others up."""

import itertools
import json
import random

import pytest
from rule_tools import ranks_in
from simulated_dumps import STEPS, Call, parallel_job, simulate, write_simulated_dumps

from ddprepro import api

pytestmark = pytest.mark.quick
SHAPES = [(2, 2, 2), (1, 4, 1), (2, 1, 4), (4, 2, 1), (1, 1, 3), (2, 3, 2)]


def only_finding(folder):
    diagnosis = api.diagnose(folder)
    assert not any("crashed" in note.text for note in diagnosis.notes)
    (finding,) = diagnosis.findings
    return finding


def random_stop(generator, groups, step):
    """Return a rank, and a number of calls after its first step at which it stops."""
    rank = generator.choice(groups["0"][1])
    per_step = sum(rank in call.ranks for call in step)
    return rank, generator.randrange(per_step, per_step * (STEPS - 1))


@pytest.mark.parametrize(("shape", "only_active"), list(itertools.product(SHAPES, [False, True])))
def test_a_host_that_stops_anywhere_is_the_only_suspect(tmp_path, shape, only_active):
    groups, step = parallel_job(*shape)
    generator = random.Random(0)
    for _ in range(8):
        rank, count = random_stop(generator, groups, step)
        states = simulate(groups, step, stopped_hosts={rank: count})
        finding = only_finding(write_simulated_dumps(tmp_path, groups, states, only_active, generator.random() < 0.5))
        assert (finding.rule, finding.suspect_ranks, finding.case) == ("stalled", [rank], None), (rank, count, finding)
        assert ranks_in(finding.message) == ranks_in(finding.fix) == {rank}
        assert "log" in finding.fix and "host" in finding.fix


@pytest.mark.parametrize("shape", SHAPES)
def test_of_two_hosts_that_stop_no_other_rank_is_named(tmp_path, shape):
    groups, step = parallel_job(*shape)
    generator = random.Random(1)
    for _ in range(8):
        stopped = dict(random_stop(generator, groups, step) for _ in range(2))
        folder = write_simulated_dumps(tmp_path, groups, simulate(groups, step, stopped), only_active=True)
        assert set() < set(only_finding(folder).suspect_ranks) <= set(stopped), stopped


@pytest.mark.parametrize(("shape", "has_timing"), list(itertools.product(SHAPES, [False, True])))
def test_a_device_that_stops_is_among_the_suspects(tmp_path, shape, has_timing):
    """Without the times at which calls start, the dumps cannot tell it from the ranks that are in the same call."""
    groups, step = parallel_job(*shape)
    generator = random.Random(2)
    for _ in range(8):
        rank, count = random_stop(generator, groups, step)
        states = simulate(groups, step, stopped_devices={rank: count})
        started = set(states) - {rank} if has_timing else ()
        diagnosis = api.diagnose(write_simulated_dumps(tmp_path, groups, states, True, started=started))
        in_its_call = sorted(states[rank][0][count].ranks)
        expected = [[rank]] if has_timing else [in_its_call] * (len(in_its_call) < len(states))
        assert [finding.suspect_ranks for finding in diagnosis.findings] == expected, (rank, count, diagnosis.findings)
        assert all("GPU" in finding.fix for finding in diagnosis.findings)


def test_a_device_that_has_failed_no_longer_marks_its_calls_as_completed(tmp_path):
    groups, step = parallel_job(2, 2, 2)
    states = simulate(groups, step, stopped_hosts={5: 9})
    states[5] = (*states[5][:2], 6)
    finding = only_finding(write_simulated_dumps(tmp_path, groups, states, only_active=True))
    assert finding.suspect_ranks == [5]
    assert "device of rank 5" in finding.evidence[0] and "CUDA error" in finding.fix


def test_a_rank_without_a_dump_is_named_only_if_most_ranks_have_one(tmp_path):
    groups, step = parallel_job(2, 2, 2)
    write_simulated_dumps(tmp_path, groups, simulate(groups, step, stopped_hosts={5: 9}))
    (tmp_path / "comm_lib_trace_rank_5").unlink()
    finding = only_finding(tmp_path)
    assert finding.suspect_ranks == [5] and "no usable dump" in finding.evidence[0]
    for rank in (4, 6, 7):
        (tmp_path / f"comm_lib_trace_rank_{rank}").unlink()
    assert api.diagnose(tmp_path).findings == []


@pytest.mark.parametrize("only_active", [False, True])
def test_a_job_that_has_finished_has_no_finding(tmp_path, only_active):
    groups, step = parallel_job(2, 2, 2)
    assert api.diagnose(write_simulated_dumps(tmp_path, groups, simulate(groups, step), only_active)).findings == []


TWO_GROUPS = {"0": ("default_pg", (0, 1, 2)), "1": ("FIRST", (0, 1)), "2": ("SECOND", (0, 1))}
EVERYONE, FIRST, SECOND = (Call(name, "all_reduce", ranks) for name, (_, ranks) in TWO_GROUPS.items())


def test_two_groups_in_different_orders_are_a_deadlock_and_not_a_stopped_rank(tmp_path):
    programs = [[EVERYONE, FIRST, SECOND, EVERYONE], [EVERYONE, SECOND, FIRST, EVERYONE], [EVERYONE, EVERYONE]]
    states = {rank: (calls, len(calls), 1) for rank, calls in enumerate(programs)}
    finding = only_finding(write_simulated_dumps(tmp_path, TWO_GROUPS, states))
    assert (finding.rule, finding.suspect_ranks) == ("deadlock", [0, 1])
    assert "FIRST" in finding.evidence[0] and "SECOND" in finding.evidence[1]


def test_a_rank_that_skips_a_call_and_goes_on_has_not_stopped(tmp_path):
    programs = [[EVERYONE, FIRST, FIRST], [EVERYONE, FIRST, SECOND], [EVERYONE]]
    states = {rank: (calls, len(calls), min(2, len(calls))) for rank, calls in enumerate(programs)}
    finding = only_finding(write_simulated_dumps(tmp_path, TWO_GROUPS, states))
    assert finding.rule in ("collective_skipped", "collectives_differ") and "dmesg" not in finding.fix


def test_of_two_ranks_that_wait_for_each_other_the_one_that_left_its_usual_order_has_skipped(tmp_path):
    usual = [FIRST, SECOND] * 3
    programs = [[*usual, FIRST], [*usual, SECOND]]
    groups = TWO_GROUPS | {"0": ("default_pg", (0, 1))}
    states = {rank: (calls, len(calls), len(usual)) for rank, calls in enumerate(programs)}
    finding = only_finding(write_simulated_dumps(tmp_path, groups, states))
    assert (finding.rule, finding.suspect_ranks) == ("collective_skipped", [1])
    assert "FIRST" in finding.evidence[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_an_editor_saves_it_gives_the_same_finding_as_the_pickle(tmp_path, encoding):
    groups, step = parallel_job(2, 2, 1)
    states = simulate(groups, step, stopped_hosts={2: 5})
    expected = only_finding(write_simulated_dumps(tmp_path / "pickles", groups, states, True))
    for path in list(write_simulated_dumps(tmp_path / "json", groups, states, True, as_json=True).iterdir()):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
        path.rename(path.with_suffix(".json"))
    assert only_finding(tmp_path / "json") == expected


def test_a_log_of_a_timeout_points_to_the_dumps_unless_they_are_given(tmp_path):
    (tmp_path / "train.log").write_text(
        "[rank0]:[E ProcessGroupNCCL.cpp:685] [Rank 0] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=7, "
        "OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
    )
    (note,) = (note for note in api.diagnose(tmp_path).notes if note.kind == "dumps")
    assert "~/.cache/torch/comm_lib_trace_rank_" in note.text and "TORCH_NCCL_TRACE_BUFFER_SIZE" in note.text
    groups, step = parallel_job(1, 4, 1)
    diagnosis = api.diagnose(write_simulated_dumps(tmp_path, groups, simulate(groups, step, stopped_hosts={3: 3})))
    assert [finding.suspect_ranks for finding in diagnosis.findings] == [[3]]
    assert "dumps" not in [note.kind for note in diagnosis.notes]
    gloo = api.diagnose(text="RuntimeError: Timed out waiting 1800000ms for recv operation to complete")
    assert "dumps" not in [note.kind for note in gloo.notes]
