"""Tests for the dict_keys_differ rule."""

from dataclasses import replace

import pytest
from builders import JOIN
from rule_tools import (
    assert_matches_example,
    broken,
    call,
    calls,
    findings,
    line_of,
    recording,
    report_on,
    run_and_get_advice,
    run_and_get_finding,
)

from ddprepro.evidence.collectives import DictKeys

METRICS = """\
scores = {"accuracy": torch.ones(()), "loss": torch.ones(())}
if rank == 1:
    scores["recall"] = torch.ones(())
"""


def stacked(operation, shapes, keys):
    """Return a recording of one collective, with a tensor of this length and a dict with these keys on each rank."""
    by_rank = [[call(5, operation, shape=f"[{n}]", size=4 * n, dict_index=rank)] for rank, n in enumerate(shapes)]
    dicts = [DictKeys("scores", False, tuple(each)) for each in keys]
    return recording(calls=replace(calls(*by_rank), dicts=dicts))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("operation", "shapes", "keys", "expected"),
    [
        ("all_reduce", (2, 3), ("ab", "abc"), ("dict_keys_differ", "metric_keys_differ")),
        ("all_gather", (4, 6), ("ab", "abc"), ("dict_keys_differ", "metric_keys_differ")),  # a sum and a count
        ("reduce", (3, 4), ("ab", "abc"), ("dict_keys_differ", "metric_keys_differ")),  # one count for all
        ("all_gather", (5, 8), ("ab", "abc"), ("collectives_differ", "collective_mismatch")),
        ("all_gather", (3, 2), ("ab", "abc"), ("collectives_differ", "collective_mismatch")),
        ("all_gather", (2, 3), ("ab", "ab"), ("collectives_differ", "collective_mismatch")),
        ("all_reduce", (5, 8), ("ab", "abc"), ("collectives_differ", None)),
    ],
)
def test_a_dict_is_the_cause_only_if_it_accounts_for_the_sizes(operation, shapes, keys, expected):
    assert [(each.rule, each.case) for each in findings(stacked(operation, shapes, keys))] == [expected]


def test_real_stacked_values(tmp_path, monkeypatch):
    monkeypatch.setenv("FORKED_RANKS", "3")
    reduction = "dist.all_reduce(torch.stack([scores[name] for name in sorted(scores)]))\n"
    finding = run_and_get_finding(tmp_path, JOIN + METRICS + reduction)
    assert (finding.case, finding.location, finding.suspect_ranks) == ("metric_keys_differ", "train.py:9", [1])
    assert "pad" not in finding.fix
    assert_matches_example(finding)


@pytest.mark.parametrize(
    "reduction",
    [
        "for name, value in scores.items():\n    dist.all_reduce(value)\n",
        "names = sorted(scores, reverse=True)\nfor name in names:\n    dist.all_reduce(scores[name])\n",
        "def total(value):\n    dist.all_reduce(value)\ntotals = [\n    total(v)\n    for v in scores.values()\n]\n",
    ],
    ids=["the extra key is last", "the extra key is first", "the loop has no key"],
)
def test_real_collective_for_each_key(tmp_path, reduction):
    source = JOIN + METRICS + reduction
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.case, finding.location) == ("metric_keys_differ", line_of("all_reduce", source))
    assert any("'recall' on rank 1" in line for line in finding.evidence)
    assert finding.suspect_ranks == []  # Either of two ranks may have the wrong keys.


def test_real_equally_many_keys_are_advice(tmp_path):
    source = JOIN + METRICS + '    del scores["loss"]\ndist.all_reduce(torch.stack(list(scores.values())))\n'
    advice = run_and_get_advice(tmp_path, source)
    assert (advice.rule, advice.location) == ("dict_keys_differ", line_of("all_reduce", source))


def test_real_different_keys_that_are_reduced_correctly(tmp_path):
    source = """\
dist.all_reduce(sum(scores.values()))
dist.all_gather_object([None, None], sorted(scores))
for name in ["accuracy", "loss", "recall"]:
    dist.all_reduce(scores.get(name, torch.zeros(())))
scores["spare"] = None
for name in scores:
    if name == "loss":
        dist.all_reduce(scores[name])
"""
    report = report_on(tmp_path, JOIN + METRICS + source)
    assert (report.returncode, report.findings + report.advice) == (0, [])


def test_real_case(tmp_path):
    assert run_and_get_finding(tmp_path, broken("metric_keys_differ")).case == "metric_keys_differ"
