"""What `check` makes of waiting ranks, as pure functions."""

import json
import time

import pytest
from builders import started

from ddprepro.check.hangs import hangs
from ddprepro.check.loops import early_exits
from ddprepro.check.observation import Observation
from ddprepro.check.proof import Proof, reprieve
from ddprepro.evidence.model import Frame, Wait
from ddprepro.evidence.waits import blocking_call, read_waits

SOURCE = """\
def train():
    for name in names:
        break
    if done:
        return
    while True:
        for batch in batches:
            loss.backward()
            if enough:
                break
        for sample in samples:
            if odd:
                break
            if bad:
                return
        def helper():
            return 1
        if converged:
            break
"""


@pytest.mark.parametrize(("line", "exits"), [(8, [10, 15, 19]), (5, []), (17, [15, 19])])
def test_only_what_leaves_a_loop_around_the_line_is_an_early_exit(tmp_path, line, exits):
    (tmp_path / "a.py").write_text(SOURCE)
    assert early_exits(Frame("a.py", line, "train", ""), tmp_path) == [f"a.py:{number}" for number in exits]


def test_source_that_cannot_be_read_has_no_early_exits(tmp_path):
    (tmp_path / "a.py").write_text("for in")
    assert [early_exits(Frame(name, 1, "train", ""), tmp_path) for name in ("a.py", "<cell>")] == [[], []]


@pytest.mark.parametrize(
    ("earlier", "line", "call"),
    [
        ("handle = dist.all_reduce(total, async_op=True)", "handle.wait()  # the sum", "wait"),
        ("requests = dist.batch_isend_irecv(operations)", "[request.wait() for request in requests]", "wait"),
        ("upload = client.put(path)", "upload.wait()", None),
        ("handle = dist.barrier(async_op=True)", "os.wait()", None),
        ("handle = dist.barrier(async_op=True)", "handle.wait(); time.sleep(60)", None),
        ("handle = dist.barrier(async_op=True)", "time.sleep(60)  # then handle.wait()", None),
    ],
)
def test_only_a_wait_on_a_distributed_handle_is_a_blocking_call(tmp_path, earlier, line, call):
    (tmp_path / "a.py").write_text(f"{earlier}\n{line}\n")
    assert blocking_call([Frame("a.py", 2, "main", line)], tmp_path) == call


@pytest.mark.parametrize(
    ("left", "stayed", "case"),
    [
        ((1, 7), (0, 8), "uneven_inputs"),  # a shorter shard
        ((1, 8), (0, 8), "uneven_inputs"),  # a skipped batch
        ((1, 8), (1, 8), "early_stop_one_rank"),  # the other has begun a further epoch
        ((0, 3), (0, 4), "early_stop_one_rank"),  # a break in mid-epoch
    ],
)
def test_the_loaders_tell_why_a_rank_left_the_loop(tmp_path, left, stayed, case):
    waits = [
        Wait(rank, call, Frame("a.py", rank, "main", ""), 60.0, progress={"exhausted": exhausted, "batches": batches})
        for rank, (call, (exhausted, batches)) in enumerate([("barrier", left), ("backward", stayed)])
    ]
    (finding,) = hangs(Observation("deadlock", tmp_path, deadlock=waits))
    assert finding.case == case


def test_a_rank_that_is_sampled_with_no_frame_of_its_own_is_not_waiting(tmp_path):
    frames = [{"file": "a.py", "line": 1, "function": "main", "source": ""}]
    for rank, own in enumerate([[], frames]):
        sample = {"frames": own, "rank": rank, "still_for": 0.0, "next_due": time.monotonic() + 60}
        (tmp_path / f"{rank}.stack").write_text(json.dumps(sample))
    assert [wait.rank for wait in read_waits(tmp_path, tmp_path)] == [1]


@pytest.mark.parametrize(
    ("progress", "facts", "doubt"),
    [
        ({}, {}, None),
        ({"accelerated": 1}, {}, "uses a GPU"),
        ({"other_backend": 1}, {}, "uses a backend"),
        ({}, {"threads": ["Thread-1"], "alone_for": 0.0}, "another thread"),
        ({}, {"pid": 2**30}, "cannot be read"),
    ],
)
def test_motionless_ranks_are_no_proof_while_something_could_release_them(progress, facts, doubt):
    with started(["sleep", "600"]) as rank:
        facts = {"world_size": 1, "pid": rank.pid, "progress": {"accelerated": 0} | progress} | facts
        proof = Proof()
        for _ in range(20):
            proof.update([Wait(0, "barrier", Frame("a.py", 1, "main", ""), 60.0, **facts)])
    assert proof.is_complete == (doubt is None)
    assert [doubt in found for found in proof.doubts] == ([True] if doubt else [])


@pytest.mark.parametrize(("restarts_left", "spared"), [(0, False), (1, True)])
def test_a_deadlock_is_left_to_a_torchrun_that_would_restart_the_job(restarts_left, spared):
    wait = Wait(0, "barrier", Frame("a.py", 1, "main", ""), 60.0, progress={"restarts_left": restarts_left})
    assert bool(reprieve([wait])) == spared
