"""A finding gives `suspect_ranks` where the evidence sets some ranks apart, and no ranks where it does not."""

import pytest
from builders import JOIN
from rule_tools import PRELUDE, run_and_get_finding, until_it_stalls


@pytest.fixture(autouse=True)
def three_ranks(monkeypatch):
    monkeypatch.setenv("FORKED_RANKS", "3")


TRAINS = "for number in range(4):\n    if (rank, number) == (1, 2):\n        CHANGE\n    step(data[rank::3])\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PRELUDE + TRAINS.replace("CHANGE", "model.module.bias.data.add_(1)"), ("state_differs_before_step", [1])),
        (PRELUDE + TRAINS.replace("CHANGE", "optimizer.param_groups[0]['lr'] = 1"), ("hyperparameters_differ", [1])),
        (PRELUDE + TRAINS.replace("CHANGE", "{}[0]"), ("job_failed", [1])),
        (JOIN + "if rank != 1:\n    dist.all_reduce(torch.ones(1))\ndist.barrier()\n", ("collective_skipped", [1])),
        (
            JOIN + "dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank == 2])\n",
            ("collectives_differ", [2]),
        ),
        (PRELUDE + TRAINS.replace("CHANGE", "pass").replace("[rank::3]", "[:8] + number"), ("same_samples", [])),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_the_rank_that_differs_from_the_other_two(tmp_path, source, expected):
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.suspect_ranks) == expected


def test_a_rank_that_only_waits_in_another_process_group_has_skipped_nothing(tmp_path):
    source = """\
first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
if rank == 2:
    time.sleep(600)
if rank == 1:
    dist.all_reduce(torch.ones(1), group=second)
dist.all_reduce(torch.ones(1), group=first)
"""
    _, finding = until_it_stalls(tmp_path, JOIN + source)
    assert (finding.rule, finding.location, finding.suspect_ranks) == ("stalled", "train.py:8", [2])


@pytest.mark.parametrize(
    ("loop_body", "suspects"),
    [
        ("(rank, step) == (2, 2) or dist.all_reduce(torch.ones(2))", [2]),
        ("if rank == 0 or step != 2:\n        dist.all_reduce(torch.ones(2))", []),
        (
            "rank and dist.recv(torch.ones(1), rank - 1)\n    rank == 2 or (rank, step) == (1, "
            "2) or dist.send(torch.ones(1), rank + 1)",
            [],
        ),
    ],
    ids=["one rank skips a call", "most ranks skip it", "a send is skipped"],
)
def test_the_rank_that_waits_for_a_skipped_call_is_not_named(tmp_path, loop_body, suspects):
    source = f"{JOIN}for step in range(4):\n    {loop_body}\n    dist.barrier()\n"
    assert run_and_get_finding(tmp_path, source).suspect_ranks == suspects
