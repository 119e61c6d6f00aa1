"""What is read from waiting ranks and their source, and what proves a deadlock."""

import json
import time

import pytest
from builders import started

from ddprepro.check.record.control_flow import surroundings
from ddprepro.check.record.deadlock_detector import DeadlockDetector, reprieve
from ddprepro.evidence.model import ControlFlow, RankState
from ddprepro.evidence.rank_states import read_rank_states
from ddprepro.probe.protocol import Frame, Progress, StackSnapshot

pytestmark = pytest.mark.quick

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


def read(folder, source, *lines):
    """The line numbers of each kind that there are any of."""
    (folder / "a.py").write_text(source)
    found = surroundings(tuple(Frame("a.py", line, "", "") for line in lines), folder)
    return {kind: [int(place[5:]) for place in places] for kind, places in vars(found).items() if places}


@pytest.mark.parametrize(("line", "exits"), [(8, [10, 15, 19]), (5, None), (17, None), (12, [13, 15, 19])])
def test_only_what_leaves_a_loop_around_the_line_is_an_exit(tmp_path, line, exits):
    assert read(tmp_path, SOURCE, line).get("exits") == exits


@pytest.mark.parametrize(
    ("source", "lines", "found"),
    [
        ("for x in d:\n if bad: continue\n step()\n if last: continue", [3], {"loops": [1], "skips": [2]}),
        ("for x in d:\n try:\n  step()\n except E: pass", [3], {"loops": [1], "skips": [4], "handlers": [4]}),
        ("def f():\n if bad: return\n step()\nfor x in d:\n f()", [5, 3], {"loops": [4], "skips": [2]}),
        ("while now() < end:\n step()", [2], {"loops": [1], "exits": [1]}),
        ("for x in d:\n step()\n s = rank == 0\n if s: break", [2], {"loops": [1], "exits": [4], "rank_exits": [4]}),
        ("for x in d:\n step()\n s = rank == 0\n broadcast(s)\n if s: break", [2], {"loops": [1], "exits": [5]}),
        ("if args.local_rank:\n pass\nelse:\n call()", [4], {"conditions": [1], "rank_tests": [1]}),
        ("if args.local_rank != -1:\n call()", [2], {"conditions": [1]}),
        ("if local_rank in [-1, 0]:\n call()", [2], {"conditions": [1], "rank_tests": [1]}),
        ("for e in range(start, 9):\n step()", [2], {"loops": [1], "resumable": [1]}),
        ("if ranking_loss:\n call()", [2], {"conditions": [1]}),
        ("if __name__ == '__main__':\n call()", [2], {}),
    ],
)
def test_the_way_to_a_call(tmp_path, source, lines, found):
    assert read(tmp_path, source, *lines) == found


def test_source_that_cannot_be_read_says_nothing(tmp_path):
    assert read(tmp_path, "for in", 1) == {}
    assert surroundings((Frame("<cell>", 1, "", ""),), tmp_path) == ControlFlow()


@pytest.mark.parametrize(("in_work_wait", "call"), [(True, "wait"), (False, None)])
def test_only_the_probe_can_show_a_wait_on_a_distributed_handle(tmp_path, in_work_wait, call):
    (tmp_path / "a.py").write_text("handle = dist.barrier(async_op=True)\nhandle.wait()\n")
    frames = [Frame("a.py", 2, "main", "handle.wait()")]
    sample = StackSnapshot(1, 0, 2, frames, Progress(), [], 0, 0, 0, time.monotonic() + 60, in_work_wait)
    (tmp_path / "0.stack").write_text(json.dumps(sample, default=vars))
    assert [wait.call for wait in read_rank_states(tmp_path, tmp_path)] == [call]


def test_a_wait_has_only_the_rank_s_own_frames_and_needs_one(tmp_path):
    files = ["parent.py", "/lib/python3.11/multiprocessing/process.py", "a.py"]
    for rank, frames in enumerate([[], [Frame(file, 1, "main", "") for file in files]]):
        sample = StackSnapshot(1, rank, 2, frames, Progress(), [], 0, 0, 0, next_due=time.monotonic() + 60)
        (tmp_path / f"{rank}.stack").write_text(json.dumps(sample, default=vars))
    assert [(wait.rank, wait.stack) for wait in read_rank_states(tmp_path, tmp_path)] == [(1, frames[-1:])]


@pytest.mark.parametrize(
    ("progress", "facts", "doubt"),
    [
        ({}, {}, None),
        ({"accelerated": 1}, {}, "uses a GPU"),
        ({"other_backend": 1}, {}, "uses a backend"),
        ({}, {"threads": ["Thread-1"], "alone_for": 0.0}, "another thread"),
        ({}, {"call": "backward"}, "no collective is known to be unfinished"),
        ({"unfinished": 1}, {"call": "backward"}, None),
        ({}, {"pid": 2**30}, "cannot be read"),
    ],
)
def test_motionless_ranks_are_no_proof_while_something_could_release_them(progress, facts, doubt):
    with started(["sleep", "600"]) as rank:
        facts = {
            "world_size": 1,
            "call": "barrier",
            "pid": rank.pid,
            "alone_for": 60.0,
            "progress": Progress(**{"accelerated": False} | progress),
        } | facts
        proof = DeadlockDetector(new_groups_differ=lambda: False, ranks_with_unmatched_calls=set)
        for _ in range(20):
            proof.update([RankState(0, frame=Frame("a.py", 1, "main", ""), still_for=60.0, **facts)])
    assert proof.is_complete == (doubt is None)
    assert [doubt in found for found in proof.doubts] == ([True] if doubt else [])


@pytest.mark.parametrize(("restarts_left", "spared"), [(0, False), (1, True)])
def test_a_deadlock_is_left_to_a_torchrun_that_would_restart_the_job(restarts_left, spared):
    wait = RankState(0, "barrier", Frame("a.py", 1, "main", ""), 60.0, progress=Progress(restarts_left=restarts_left))
    assert bool(reprieve([wait])) == spared
