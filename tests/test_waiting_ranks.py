"""Tests for reading the stacks and the source of waiting ranks, and for the deadlock detector."""

import json
import time

import pytest
from builders import started

from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.check.record.deadlock_detector import DeadlockDetector, reason_not_to_kill
from ddprepro.evidence.collectives import CollectiveTable
from ddprepro.evidence.model import ControlFlow, RankState
from ddprepro.evidence.rank_states import rank_state_from_stack, read_rank_states
from ddprepro.probe.library_frames import enclosing_torch_call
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


def control_flow_at(folder, source, *lines):
    """Return the line numbers in each non-empty field of the ControlFlow of a stack that has these lines."""
    (folder / "a.py").write_text(source)
    flow = read_control_flow(tuple(Frame("a.py", line, "", "") for line in lines), folder)
    return {name: [int(location[5:]) for location in locations] for name, locations in vars(flow).items() if locations}


@pytest.mark.parametrize(("line", "exits"), [(8, [10, 15, 19]), (5, None), (17, None), (12, [13, 15, 19])])
def test_only_statements_that_leave_an_enclosing_loop_are_exits(tmp_path, line, exits):
    assert control_flow_at(tmp_path, SOURCE, line).get("exits") == exits


@pytest.mark.parametrize(
    ("source", "lines", "expected"),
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
def test_control_flow_around_a_call(tmp_path, source, lines, expected):
    assert control_flow_at(tmp_path, source, *lines) == expected


def test_unreadable_source_gives_empty_control_flow(tmp_path):
    assert control_flow_at(tmp_path, "for in", 1) == {}
    assert read_control_flow((Frame("<cell>", 1, "", ""),), tmp_path) == ControlFlow()


@pytest.mark.parametrize(("in_work_wait", "call"), [(True, "wait"), (False, None)])
def test_wait_is_a_distributed_call_only_if_the_probe_says_so(tmp_path, in_work_wait, call):
    (tmp_path / "a.py").write_text("handle = dist.barrier(async_op=True)\nhandle.wait()\n")
    frames = [Frame("a.py", 2, "main", "handle.wait()")]
    snapshot = StackSnapshot(1, 0, 2, frames, Progress(), [], 0, 0, 0, time.monotonic() + 60, in_work_wait)
    (tmp_path / "0.stack").write_text(json.dumps(snapshot, default=vars))
    assert [state.call for state in read_rank_states(tmp_path, tmp_path)] == [call]


USER = ("a.py", "main")
ALL_REDUCE = ("torch/distributed/distributed_c10d.py", "all_reduce")
BACKWARD = ("torch/autograd/graph.py", "_engine_run_backward")
DDP_FORWARD = ("torch/nn/parallel/distributed.py", "forward")
FSDP_FORWARD = ("torch/distributed/fsdp/_runtime_utils.py", "_pre_forward")


@pytest.mark.parametrize(
    ("stack", "blocked_in", "issued_by"),
    [
        ([USER, ALL_REDUCE], "all_reduce", "all_reduce"),
        ([USER, BACKWARD], "backward", "backward"),
        ([USER, DDP_FORWARD, ALL_REDUCE], "DDP.forward", "DDP.forward"),
        ([USER, DDP_FORWARD, USER, ALL_REDUCE], "all_reduce", "all_reduce"),
        ([USER, BACKWARD, USER, ALL_REDUCE], "all_reduce", "backward"),
        ([USER, BACKWARD, USER], None, "backward"),
        ([USER, FSDP_FORWARD, ALL_REDUCE], "all_reduce", "FSDP.forward"),
        ([USER, DDP_FORWARD, ("/site-packages/model.py", "forward"), ALL_REDUCE], "all_reduce", "DDP.forward"),
        ([USER, DDP_FORWARD, ("torch/nn/modules/linear.py", "forward")], None, "DDP.forward"),
    ],
)
def test_call_that_blocks_a_rank_and_call_that_issues_a_collective(stack, blocked_in, issued_by):
    frames = [Frame(file, 1, function, "") for file, function in stack]
    assert rank_state_from_stack(frames, 0, 2, 1).call == blocked_in
    assert enclosing_torch_call(stack) == issued_by


def test_rank_state_drops_the_parent_frames_and_an_empty_stack_is_ignored(tmp_path):
    files = ["parent.py", "/lib/python3.11/multiprocessing/process.py", "a.py"]
    for rank, frames in enumerate([[], [Frame(file, 1, "main", "") for file in files]]):
        snapshot = StackSnapshot(1, rank, 2, frames, Progress(), [], 0, 0, 0, next_due=time.monotonic() + 60)
        (tmp_path / f"{rank}.stack").write_text(json.dumps(snapshot, default=vars))
    assert [(state.rank, state.stack) for state in read_rank_states(tmp_path, tmp_path)] == [(1, frames[-1:])]


@pytest.mark.parametrize(
    ("progress", "fields", "term"),
    [
        ({}, {}, None),
        ({"accelerated": 1}, {}, "GPU"),
        ({"other_backend": 1}, {}, "backend"),
        ({}, {"threads": ["Thread-1"], "alone_for": 0.0}, "Thread-1"),
        ({}, {"call": "backward"}, "unfinished"),
        ({"unfinished": 1}, {"call": "backward"}, None),
        ({}, {"pid": 2**30}, "connections"),
    ],
)
def test_blocked_ranks_are_not_a_deadlock_if_something_could_release_them(progress, fields, term):
    with started(["sleep", "600"]) as rank:
        fields = {
            "world_size": 1,
            "call": "barrier",
            "pid": rank.pid,
            "alone_for": 60.0,
            "progress": Progress(**{"accelerated": False} | progress),
        } | fields
        detector = DeadlockDetector(read_collectives=CollectiveTable)
        for _ in range(20):
            detector.update([RankState(0, frame=Frame("a.py", 1, "main", ""), still_for=60.0, **fields)])
    assert detector.is_proved == (term is None)
    assert [term in reason for reason in detector.doubts] == ([True] if term else [])
    if term != "connections":  # The summary must not show the check as passed after a doubt has prevented the proof.
        assert list(detector.obstacles.values()) == detector.doubts


@pytest.mark.parametrize(("restarts_left", "spared"), [(0, False), (1, True)])
def test_deadlocked_job_is_not_killed_if_torchrun_would_restart_it(restarts_left, spared):
    state = RankState(0, "barrier", Frame("a.py", 1, "main", ""), 60.0, progress=Progress(restarts_left=restarts_left))
    assert bool(reason_not_to_kill([state])) == spared
