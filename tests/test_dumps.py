"""Tests for `ddprepro diagnose` on Flight Recorder dumps and on py-spy output."""

import json
import os
import pickle
import re
import subprocess

import pytest
from builders import FORKED, JOIN, assert_usage_error, job
from rule_tools import numbers_after, ranks_in

from ddprepro import api

C10D = "/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"


def entry(number, line, operation="all_reduce", state="completed", backend="nccl", **changes):
    """Return one entry of a dump, with the keys that torch's FlightRecorderDetail.hpp writes."""
    return {
        "record_id": number + 5000,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "profiling_name": f"{backend}:{operation}",
        "input_sizes": [[4]],
        "input_dtypes": ["Float"],
        "output_sizes": [[4]],
        "output_dtypes": ["Float"],
        "state": state,
        "retired": state == "completed",
        "is_p2p": False,
        "frames": [{"name": operation, "filename": C10D, "line": 9}, {"name": "f", "filename": "a.py", "line": line}],
    } | changes


def write_dumps(folder, *by_rank, world_size=None, status=None):
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(world_size or len(by_rank))))}}
    for rank, entries in enumerate(by_rank):
        data = {"version": "2.10", "pg_config": config, "entries": entries, "pg_status": {"0": status or {}}}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(data, 2))
    return folder


def has_note(diagnosis, kind, *terms):
    """Return True if one note of this kind contains all the terms."""
    return any(note.kind == kind and all(term in note.text for term in terms) for note in diagnosis.notes)


def test_real_dumps_of_a_hang(ddprepro, tmp_path):
    source = """\
dist.all_reduce(torch.ones(2), group=dist.new_group([0, 1]))
dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
dist.gather(torch.ones(1), [torch.ones(1), torch.ones(1)] if rank == 0 else None)
if rank == 0:
    dist.all_reduce(torch.ones(3), async_op=True)
with open(f"dumps/rank_{rank}", "wb") as file:
    file.write(torch._C._distributed_c10d._dump_fr_trace(True, True, False))
while len(os.listdir("dumps")) < 2:
    time.sleep(0.1)
time.sleep(1)
os._exit(0)
"""
    (tmp_path / "dumps").mkdir()
    subprocess.run([*FORKED, job(tmp_path, JOIN + source)], cwd=tmp_path, check=True)
    result = ddprepro("diagnose", "dumps", "--json=report.json", cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, report["matches"][0]["case"]) == (0, "rank0_only_collective")
    heading, message = result.stdout.splitlines()[:2]
    assert (heading, numbers_after("collective", message)) == ("collective_skipped at job.py:10", {2})


@pytest.mark.parametrize("dump", ["_dump_fr_trace()", "_dump_fr_trace_json()", "_dump_fr_trace(True, True, True)"])
def test_real_dumps_lead_through_a_recv_to_the_rank_that_sleeps(tmp_path, dump):
    source = f"""\
import threading
def write_dump():
    with open(f"dumps/rank_{{rank}}", "wb") as file:
        file.write(torch._C._distributed_c10d.{dump})
    while len(os.listdir("dumps")) < 3:
        time.sleep(0.1)
    time.sleep(1)
    os._exit(0)
dist.barrier()
threading.Timer(3, write_dump).start()
time.sleep(600) if rank == 2 else dist.recv(torch.ones(1), 2) if rank == 1 else dist.barrier()
"""
    (tmp_path / "dumps").mkdir()
    command = [*FORKED, job(tmp_path, JOIN + source)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"FORKED_RANKS": "3"}, check=True)
    (finding,) = api.diagnose(tmp_path / "dumps").findings
    assert (finding.rule, finding.suspect_ranks) == ("stalled", [2])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("last", "rule", "pattern"),
    [
        ([], "stalled", "Rank 2 has no unfinished call.*ranks 0-1.*a.py:5"),
        ([entry(8, 5, state="started", input_sizes=[[6]])], "collectives_differ", r"\[6].*rank 2.*\[4].*ranks 0-1"),
        ([entry(8, 5, state="started", input_dtypes=["Int"])], "collectives_differ", "int32.*rank 2.*float32"),
        ([entry(8, 9, "all_reduce_barrier", "scheduled")], "collectives_differ", "barrier.*all_reduce.*skipped"),
    ],
)
def test_one_rank_differs_in_nccl_dumps(tmp_path, last, rule, pattern):
    usual = [entry(7, 3), entry(8, 5, state="started")]
    (finding,) = api.diagnose(write_dumps(tmp_path, usual, usual, [entry(7, 3), *last])).findings
    assert (finding.rule, numbers_after("collective", finding), finding.suspect_ranks) == (rule, {8}, [2])
    assert any(re.search(pattern, line) for line in finding.evidence), finding.evidence


@pytest.mark.quick
def test_dumps_of_a_correct_job_taken_at_different_times_give_no_finding(tmp_path):
    sends = entry(8, 4, "send 0->1", is_p2p=True)
    diagnosis = api.diagnose(write_dumps(tmp_path, [entry(7, 3), sends, entry(8, 3), entry(9, 3)], [entry(7, 3)]))
    assert (diagnosis.findings, diagnosis.matches) == ([], [])
    assert has_note(diagnosis, "snapshot", "no incompatible")


@pytest.mark.quick
def test_a_rank_that_waits_in_a_group_whose_members_are_not_listed_is_not_named(tmp_path):
    """An older gloo lists no members, and marks a finished call only as retired."""

    def old(record, number, group=("0", "default_pg"), retired=False):
        fields = {"record_id": record, "process_group": group, "pg_id": int(group[0]), "retired": retired}
        return entry(number, 3, state="scheduled", backend="gloo", **fields)

    subgroup = "1", "undefined"
    start = [old(0, 1, retired=True), old(1, 1, subgroup, retired=True)]
    (finding,) = api.diagnose(
        write_dumps(tmp_path, [start[0], old(1, 2)], [*start, old(2, 2, subgroup)], start)
    ).findings
    assert finding.suspect_ranks == [2]


@pytest.mark.quick
def test_a_gloo_rank_that_waits_for_a_rank_without_a_dump_is_not_named(tmp_path):
    config = {"0": {"ranks": "[0, 1, 2]"}, "1": {"ranks": "[1, 2]"}}
    in_subgroup = entry(1, 4, state="scheduled", backend="gloo", process_group=("1", "undefined"), pg_id=1)
    for rank, last in enumerate([entry(8, 5, state="scheduled", backend="gloo"), in_subgroup]):
        dump = {"pg_config": config, "entries": [entry(7, 3, backend="gloo"), last]}
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump))
    assert [finding.suspect_ranks for finding in api.diagnose(tmp_path).findings] == [[2]]


def uneven_all_gather(number, rank, state):
    """Return the entries that NCCL records for it: a broadcast from each rank, and then the state of them all."""
    parts = [entry(number, 4, "_broadcast_oop", "scheduled", input_sizes=[[2 + root + rank]]) for root in (0, 1)]
    return [*parts, entry(number, 4, "ALLGATHER_coalesced", state, input_sizes=[], output_sizes=[])]


@pytest.mark.quick
@pytest.mark.parametrize("only_active", [False, True])
def test_the_parts_of_an_uneven_all_gather_that_completed_are_not_blamed(tmp_path, only_active):
    by_rank = [
        [*uneven_all_gather(7, rank, "completed"), entry(8, 3), entry(9, 5, state="scheduled")] for rank in (0, 1)
    ]
    del by_rank[1][-1]
    listed = [[item for item in entries if item["state"] != "completed" or not only_active] for entries in by_rank]
    (finding,) = api.diagnose(write_dumps(tmp_path, *listed)).findings
    assert (finding.location, numbers_after("collective", finding), finding.suspect_ranks) == ("a.py:5", {9}, [1])


@pytest.mark.quick
def test_batches_of_one_send_that_completed_are_not_unfinished(tmp_path):
    """The dumps list only what is not marked as completed, and NCCL never marks the parts of a batch."""
    names = "send 0->1", "recv 1<-0", "recv 2<-0"
    by_rank = [[entry(0, 4, name, "scheduled", is_p2p=True, p2p_seq_id=number) for number in (1, 2)] for name in names]
    status = {"last_enqueued_collective": 2, "last_completed_collective": 2}
    assert api.diagnose(write_dumps(tmp_path, *by_rank, status=status)).findings == []


@pytest.mark.quick
def test_an_uneven_all_gather_that_hangs_is_named_as_one(tmp_path):
    (finding,) = api.diagnose(write_dumps(tmp_path, uneven_all_gather(8, 0, "scheduled"), [entry(7, 3)])).findings
    assert "collective 8 (all_gather)" in finding.evidence[0] and finding.suspect_ranks == [1]


@pytest.mark.quick
@pytest.mark.parametrize("other", [[], [entry(8, 9, "broadcast", "scheduled")]])
def test_a_reduction_from_the_autograd_thread_is_in_a_backward_pass(ddprepro, tmp_path, other):
    reduction = entry(8, 0, state="scheduled", frames=[], thread_name="pt_autograd_0")
    shown = ddprepro("diagnose", write_dumps(tmp_path, [entry(7, 3), reduction], [entry(7, 3), *other])).stdout
    assert "backward" in shown and "?:0" not in shown


@pytest.mark.quick
def test_a_rank_that_has_taken_a_branch_before_is_not_said_to_skip_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text("dist.barrier()\nif rank < 2:\n    dist.all_reduce(loss)\n")
    hanging = entry(8, 3, state="scheduled")
    for earlier, rule in (entry(7, 1), "collective_skipped"), (entry(7, 3), "stalled"):
        (finding,) = api.diagnose(write_dumps(tmp_path, [earlier, hanging], [earlier])).findings
        assert finding.rule == rule


@pytest.mark.quick
def test_missing_and_damaged_dumps_are_named(tmp_path):
    write_dumps(tmp_path, *[[entry(8, 5, state="started")]] * 3, world_size=4)
    os.truncate(tmp_path / "nccl_trace_rank_2", 150)
    diagnosis = api.diagnose(tmp_path)
    assert has_note(diagnosis, "snapshot", "ranks 0-1", "collective 8", "all_reduce float32[4] at a.py:5")
    assert has_note(diagnosis, "not_checked", "nccl_trace_rank_2", "damaged")
    assert has_note(diagnosis, "not_checked", "2-3", "dump")


@pytest.mark.quick
def test_empty_dumps_are_a_usage_error(tmp_path):
    with pytest.raises(api.UsageError, match="TORCH_NCCL_TRACE_BUFFER_SIZE"):
        api.diagnose(write_dumps(tmp_path, [], []))


class MakesFolderWhenLoaded:
    """An object that leaves a folder behind if its pickle is ever run."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("data", "term"),
    [
        ({"entries": [MakesFolderWhenLoaded()]}, "plain data"),
        (MakesFolderWhenLoaded(), "loaded"),
        ({"entries": [{"collective_seq_id": "one"}]}, "entries.0.collective_seq_id"),
        ({"entries": [entry(1, 1, frames=[1])]}, "frames"),
        (["entries"], "damaged"),
    ],
)
def test_only_valid_dumps_of_plain_data_are_loaded(ddprepro, tmp_path, data, term):
    (tmp_path / "rank_0").write_bytes(pickle.dumps(data))
    assert_usage_error(ddprepro("diagnose", ".", cwd=tmp_path), "rank_0", term)
    assert os.listdir(tmp_path) == ["rank_0"]


@pytest.mark.quick
def test_log_is_diagnosed_in_a_folder_with_other_pickles(tmp_path):
    (tmp_path / "shard_0.pkl").write_bytes(pickle.dumps([1]))
    (tmp_path / "rank_0").write_bytes(pickle.dumps({"entries": 1}))
    (tmp_path / "train.log").write_text("ValueError: trying to initialize the default process group twice!\n")
    assert api.diagnose(tmp_path).matches[0].case.id == "double_init"


def py_spy_output(pid, *frames):
    lines = "".join(f"    {frame}\n" for frame in frames)
    heading = f"Process {pid}: python train.py\nPython v3.12.3 (/usr/bin/python)"
    return f'{heading}\n\nThread {pid} (idle): "MainThread"\n{lines}'


@pytest.mark.quick
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ranks_of_py_spy_output_come_from_the_file_names(tmp_path, newline):
    waiting = py_spy_output(7, "barrier (torch/distributed/distributed_c10d.py:48)", "<module> (elsewhere.py:9)")
    straggler = py_spy_output(5, "wait (threading.py:327)", "get (queue.py:171)", "<module> (elsewhere.py:6)")
    for rank, text in enumerate([waiting, straggler]):
        (tmp_path / f"rank{rank}.txt").write_text(text, newline=newline)
    diagnosis = api.diagnose(tmp_path)
    assert [(finding.rule, finding.location) for finding in diagnosis.findings] == [("stalled", "elsewhere.py:6")]
    assert ranks_in(diagnosis.findings[0].evidence[-1]) == {1}
    assert has_note(diagnosis, "not_checked", "stuck", "ddprepro attach")


@pytest.mark.quick
def test_stacks_of_working_ranks_give_no_finding():
    diagnosis = api.diagnose(
        text=py_spy_output(5, "<module> (elsewhere.py:6)") + py_spy_output(6, "<module> (elsewhere.py:7)")
    )
    assert diagnosis.findings == []
    assert has_note(diagnosis, "snapshot", "elsewhere.py:6", "elsewhere.py:7")
