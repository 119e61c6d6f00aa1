"""diagnose, on Flight Recorder dumps and on py-spy's text."""

import json
import os
import pickle
import subprocess

import pytest
from builders import FORKED, JOIN, assert_usage_error, job

from ddprepro import api

C10D = "/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"


def entry(number, line, operation="all_reduce", state="completed", backend="nccl", **changes):
    """With the keys of FlightRecorderDetail.hpp, in torch's source."""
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


def dumps(folder, *by_rank, world_size=None):
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(world_size or len(by_rank))))}}
    for rank, entries in enumerate(by_rank):
        data = {"version": "2.10", "pg_config": config, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(data, 2))
    return folder


def notes(diagnosis):
    return "\n".join(note.text for note in diagnosis.notes)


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
    assert result.stdout.startswith("collective_skipped at job.py:10\n  the ranks part at call 2\n")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("last", "rule", "words"),
    [
        ([], "collective_skipped", "rank 2 had not made this call: it was skipped there, or not yet reached"),
        (
            [entry(8, 5, state="started", input_sizes=[[6]])],
            "collectives_differ",
            "[6] on rank 2, and [4] on ranks 0-1",
        ),
        ([entry(8, 5, state="started", input_dtypes=["Int"])], "collectives_differ", "int32 on rank 2"),
        ([entry(8, 9, "all_reduce_barrier", "scheduled")], "collectives_differ", "barrier against all_reduce"),
    ],
)
def test_the_odd_rank_in_dumps_of_nccl_s_form(tmp_path, last, rule, words):
    usual = [entry(7, 3), entry(8, 5, state="started")]
    (finding,) = api.diagnose(dumps(tmp_path, usual, usual, [entry(7, 3), *last])).findings
    assert finding.rule == rule
    assert any(words in line for line in finding.evidence), finding.evidence


@pytest.mark.quick
def test_dumps_of_a_sound_job_that_were_taken_at_different_times(tmp_path):
    sends = entry(8, 4, "send 0->1", is_p2p=True)
    diagnosis = api.diagnose(dumps(tmp_path, [entry(7, 3), sends, entry(8, 3), entry(9, 3)], [entry(7, 3)]))
    assert (diagnosis.findings, diagnosis.matches) == ([], [])
    assert "no call that cannot meet" in notes(diagnosis)


@pytest.mark.quick
def test_a_rank_without_a_dump_or_with_a_damaged_one_is_named(tmp_path):
    dumps(tmp_path, *[[entry(8, 5, state="started")]] * 3, world_size=4)
    os.truncate(tmp_path / "nccl_trace_rank_2", 150)
    said = notes(api.diagnose(tmp_path))
    assert "On ranks 0-1, call 8 is not known to have completed: all_reduce float32[4] at a.py:5" in said
    assert "nccl_trace_rank_2: it is cut short" in said
    assert "ranks 2-3 of 4: no dump that can be read" in said


@pytest.mark.quick
def test_dumps_from_a_recorder_that_was_off_give_no_all_clear(tmp_path):
    with pytest.raises(api.UsageError, match="TORCH_FR_BUFFER_SIZE"):
        api.diagnose(dumps(tmp_path, [], []))


class Program:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"entries": [Program()]}, "only plain data is loaded"),
        (Program(), "was not loaded"),
        ({"entries": [{"collective_seq_id": "one"}]}, "entries.0.collective_seq_id"),
        ({"entries": [entry(1, 1, frames=[1])]}, "frames are damaged"),
        (["entries"], "damaged"),
    ],
)
def test_only_plain_dumps_are_loaded(ddprepro, tmp_path, data, words):
    (tmp_path / "rank_0").write_bytes(pickle.dumps(data))
    assert_usage_error(ddprepro("diagnose", ".", cwd=tmp_path), "rank_0", words)
    assert os.listdir(tmp_path) == ["rank_0"]


@pytest.mark.quick
def test_a_log_is_still_read_beside_pickles(tmp_path):
    (tmp_path / "shard_0.pkl").write_bytes(pickle.dumps([1]))
    (tmp_path / "rank_0").write_bytes(pickle.dumps({"entries": 1}))
    (tmp_path / "train.log").write_text("ValueError: trying to initialize the default process group twice!\n")
    assert api.diagnose(tmp_path).matches[0].case.id == "double_init"


def stack(pid, *frames):
    lines = "".join(f"    {frame}\n" for frame in frames)
    heading = f"Process {pid}: python train.py\nPython v3.12.3 (/usr/bin/python)"
    return f'{heading}\n\nThread {pid} (idle): "MainThread"\n{lines}'


@pytest.mark.quick
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_py_spy_s_text_takes_its_ranks_from_the_files_names(tmp_path, newline):
    waits = stack(7, "barrier (torch/distributed/distributed_c10d.py:48)", "<module> (elsewhere.py:9)")
    blocks = stack(5, "wait (threading.py:327)", "get (queue.py:171)", "<module> (elsewhere.py:6)")
    for rank, text in enumerate([waits, blocks]):
        (tmp_path / f"rank{rank}.txt").write_text(text, newline=newline)
    diagnosis = api.diagnose(tmp_path)
    assert [(one.rule, one.location) for one in diagnosis.findings] == [("stalled", "elsewhere.py:6")]
    assert "the others wait for rank 1" in diagnosis.findings[0].evidence[-1]
    assert "one look cannot show it" in notes(diagnosis)


@pytest.mark.quick
def test_stacks_of_ranks_at_work_are_no_finding():
    diagnosis = api.diagnose(text=stack(5, "<module> (elsewhere.py:6)") + stack(6, "<module> (elsewhere.py:7)"))
    assert (diagnosis.findings, "No rank is in a distributed call" in notes(diagnosis)) == ([], True)
