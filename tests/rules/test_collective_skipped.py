"""Tests for the collective_skipped rule."""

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
    has_torch,
    needs_torch,
    numbers_after,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
    wait,
)

from ddprepro.probe.protocol import Progress


@pytest.mark.quick
@pytest.mark.parametrize(
    ("conditions_0", "conditions_1", "expected"),
    [
        (["a:1"], [], ("collective_skipped", "rank0_only_collective")),
        (["a:1", "a:2"], ["a:1"], ("collective_skipped", "rank0_only_collective")),
        (["a:1"], ["a:1"], ("deadlock", None)),  # the two branches of one condition
        (["a:1"], ["a:7"], ("deadlock", None)),
    ],
)
def test_rank_dependent_condition_around_only_one_call(conditions_0, conditions_1, expected):
    states = wait(0, "all_reduce", 3, rank_tests=conditions_0), wait(1, "barrier", 8, rank_tests=conditions_1)
    assert rules_and_cases(deadlocked(*states)) == [expected]


@pytest.mark.quick
def test_ddp_forward_in_eval_mode_on_one_rank():
    states = wait(0, "DDP.forward", 3, Progress(evaluating=True)), wait(1, "barrier", 8)
    assert rules_and_cases(deadlocked(*states)) == [("collective_skipped", "rank0_validation")]


@pytest.mark.quick
def test_no_case_is_named_if_every_rank_is_validating():
    states = wait(0, "DDP.forward", 3, Progress(evaluating=True)), wait(1, "barrier", 8, Progress(evaluating=True))
    assert rules_and_cases(deadlocked(*states)) == [("collective_skipped", None)]


@pytest.mark.quick
def test_dataloader_counts_take_priority_over_a_rank_dependent_condition():
    states = wait(0, "barrier", 9, Progress(3, True), rank_tests=["a:8"]), wait(1, "backward", 4, Progress(4))
    assert rules_and_cases(deadlocked(*states)) == [("loop_left_early", "uneven_inputs")]


@needs_torch("2.8", "gloo has no Flight Recorder, so a wait in DDP's forward pass is only a stall")
def test_real_barrier_on_rank_0_is_not_reported_as_an_early_stop(tmp_path):
    loop = """\
for epoch in range(3):
    step(data)
    if rank == 0:
        dist.barrier()
    if epoch == 2:
        break
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case, finding.location) == (
        "collective_skipped",
        "rank0_only_collective",
        "train.py:16",
    )
    assert ranks_in(finding) == {0, 1}
    if has_torch("2.14"):  # An older torch does not show the probe the broadcast in which rank 1 waits.
        assert numbers_after("collective", finding) == {5}
        assert_matches_example(finding)


@pytest.mark.parametrize("case", ["rank0_validation", "new_group_members_only"])
def test_real_cases(tmp_path, case):
    finding = run_and_get_finding(tmp_path, broken(case))
    assert (finding.rule, finding.case) == ("collective_skipped", case)


@pytest.mark.quick
def test_extra_collective_is_found_before_the_collective_at_which_the_job_hangs():
    loss, extra, end = call(5), call(7), call(9, "barrier")
    table = calls([loss, extra, loss, loss], [loss, loss, loss, end])
    (finding,) = findings(recording(calls=table, ending="timeout", returncode=None))
    assert (finding.rule, finding.location) == ("collective_skipped", "train.py:7")
    assert numbers_after("collective", finding) == {2}


def test_real_job_that_waits_like_nccl(tmp_path):
    """Imitate NCCL on gloo: the collective returns at once, the rank spins at a later line, and a timer aborts it."""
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
    assert numbers_after("collective", finding) == {2}
    assert any("Last seen" in line and ranks_in(line) for line in finding.evidence)
    assert any("line 15 (unfinished)" in line for line in finding.evidence) == has_torch("2.8")


@needs_torch("2.8", "gloo has no Flight Recorder, so a wait in DDP's forward pass is only a stall")
def test_real_evaluation_on_every_rank_with_shards_of_different_lengths(tmp_path):
    source = """\
model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4)).eval()
for inputs in data[: 16 + 8 * rank].split(8):
    model(inputs)
model.train()
dist.barrier()
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + source)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("collective_skipped", None, [])
    assert "same number of batches" in finding.fix


@pytest.mark.quick
@pytest.mark.parametrize(("counted", "suspects"), [([], []), (["train.py:2"], [0])])
def test_a_branch_after_a_loop_is_the_cause_only_if_the_loop_has_a_fixed_length(counted, suspects):
    step = call(3, via="backward", ways={"loops": ["train.py:2"], "counted": counted})
    branch = call(5, "barrier", ways={"conditions": ["train.py:4"]})
    (finding,) = findings(recording(calls=calls([step, branch], [step, step]), ending="timeout", returncode=None))
    assert (finding.rule, finding.suspect_ranks) == ("collective_skipped", suspects)


def test_real_call_that_may_lack_its_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("FORKED_RANKS", "3")
    source = "pair = dist.new_group([0, 1])\ndist.barrier()\nif rank < 2:\n    dist.all_reduce(torch.ones(1))\n"
    finding = run_and_get_finding(tmp_path, JOIN + source)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("collective_skipped", None, [])
    assert "`group`" in finding.fix


def test_real_new_groups_in_different_orders_are_not_blamed_on_non_members(tmp_path, monkeypatch):
    monkeypatch.setenv("FORKED_RANKS", "3")
    source = "for members in [[0, 1], [1, 2]][:: -1 if rank == 0 else 1]:\n    dist.new_group(members)\n"
    finding = run_and_get_finding(tmp_path, JOIN + source)
    assert finding.case is None
    assert any("order" in line for line in finding.evidence)
