import pytest
from builders import JOIN
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    broken,
    call,
    calls,
    deadlocked,
    findings,
    recording,
    rules_and_cases,
    run_and_get_finding,
    wait,
)

from ddprepro.probe.protocol import Progress


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "theirs", "found"),
    [
        (["a:1"], [], ("collective_skipped", "rank0_only_collective")),
        (["a:1", "a:2"], ["a:1"], ("collective_skipped", "rank0_only_collective")),
        (["a:1"], ["a:1"], ("deadlock", None)),  # the two branches of one test
        (["a:1"], ["a:7"], ("deadlock", None)),
    ],
)
def test_a_test_of_the_rank_that_the_others_are_outside(ours, theirs, found):
    assert rules_and_cases(
        deadlocked(wait(0, "all_reduce", 3, rank_tests=ours), wait(1, "barrier", 8, rank_tests=theirs))
    ) == [found]


@pytest.mark.quick
def test_a_forward_in_eval_mode():
    waits = wait(0, "DDP.forward", 3, Progress(evaluating=True)), wait(1, "barrier", 8)
    assert rules_and_cases(deadlocked(*waits)) == [("collective_skipped", "rank0_validation")]


@pytest.mark.quick
def test_ranks_that_all_validate_are_not_rank_0_alone():
    waits = wait(0, "DDP.forward", 3, Progress(evaluating=True)), wait(1, "barrier", 8, Progress(evaluating=True))
    assert rules_and_cases(deadlocked(*waits)) == [("collective_skipped", None)]


@pytest.mark.quick
def test_the_loaders_counts_outweigh_the_source():
    waits = wait(0, "barrier", 9, Progress(3, True), rank_tests=["a:8"]), wait(1, "backward", 4, Progress(4))
    assert rules_and_cases(deadlocked(*waits)) == [("loop_left_early", "uneven_inputs")]


def test_a_real_barrier_on_rank_0_is_not_taken_for_an_early_stop(tmp_path):
    loop = """\
for epoch in range(3):
    step(data)
    if rank == 0:
        dist.barrier()
    if epoch == 2:
        break
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.case, finding.location) == ("rank0_only_collective", "train.py:16")
    assert_matches_example(finding)


def test_a_real_validation_on_rank_0(tmp_path):
    assert run_and_get_finding(tmp_path, broken("rank0_validation")).case == "rank0_validation"


def test_a_real_new_group_by_its_members_only(tmp_path):
    assert run_and_get_finding(tmp_path, broken("new_group_members_only")).case == "new_group_members_only"


@pytest.mark.quick
def test_a_surplus_call_that_met_another_of_its_size_is_found_before_the_place_where_the_ranks_stick():
    loss, extra, end = call(5), call(7), call(9, "barrier")
    (finding,) = findings(
        recording(calls=calls([loss, extra, loss, loss], [loss, loss, loss, end]), ending="timeout", returncode=None)
    )
    assert (finding.rule, finding.location, finding.message) == (
        "collective_skipped",
        "train.py:7",
        "the ranks part at call 2",
    )


def test_a_job_that_waits_as_nccl_does(tmp_path):
    """A stand-in, on gloo: the call returns at once, the rank spins in an ordinary line, and a watchdog aborts it."""
    source = """\
import threading
def item(tensor, work):
    while not work.is_completed():
        pass
    return tensor.item()
loss = torch.ones(1)
dist.all_reduce(loss)
threading.Timer(12, os.abort).start()
if rank == 0:
    work = dist.all_reduce(loss, async_op=True)
else:
    loss += 1
work = dist.barrier(async_op=True)
print(item(loss, work))
"""
    finding = run_and_get_finding(tmp_path, JOIN + source)
    assert (finding.rule, finding.location) == ("collective_skipped", "train.py:15")
    assert finding.evidence[1].startswith("rank 1 in barrier at train.py:18")
    assert any(line.startswith("in the end, rank") for line in finding.evidence)
    assert any("line 15 (unfinished)" in line for line in finding.evidence)
