"""Tests of splitting a run into CI shards and of merging their reports."""

import json
import xml.etree.ElementTree as ElementTree

import pytest
from builders import KEY_ERROR, assert_usage_error, cases_of, write_case
from hypothesis import given, settings
from hypothesis import strategies as st

from ddprepro.reproduce.scheduling.ci_shards import take_shard


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0.05, 20), min_size=1, max_size=60), st.integers(1, 12))
@pytest.mark.quick
def test_shards_are_disjoint_complete_and_balanced(costs, count):
    items = list(range(len(costs)))
    shards = [take_shard(items, costs, index, count) for index in range(1, count + 1)]
    assert [item for shard in shards for item in shard] == items
    for shard in shards:
        assert sum(costs[item] for item in shard) <= sum(costs) / count + max(costs) + 1e-9


@pytest.fixture(scope="module")
def shards(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for name in "abc":
        no_fix = KEY_ERROR + "[scripts.fixed.requires]\ntorch = '<1'"
        write_case(folder / name, expect=no_fix, **({"broken": "pass"} if name == "c" else {}))
    paths = [folder / f"{index}.json" for index in (1, 2)]
    for index, path in enumerate(paths, start=1):
        ddprepro("run-all", "--cases-dir", folder, "--cold", "--shard", f"{index}/2", "--json", path)
    return paths


def test_merge_joins_shards_in_any_order(ddprepro, shards, tmp_path):
    result = ddprepro("merge", *reversed(shards), "--json", "-", "--junit", tmp_path / "junit.xml")
    assert result.returncode == 1
    assert [(name, case["verdict"]) for name, case in cases_of(result).items()] == [
        ("a", "skipped"),
        ("b", "skipped"),
        ("c", "not_reproduced"),
    ]
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")) == 3


def test_merge_refuses_missing_and_repeated_shards(ddprepro, shards):
    assert_usage_error(ddprepro("merge", shards[0]), "no report", "2/2")
    assert_usage_error(ddprepro("merge", *shards, shards[0]), "1/2", "twice")


@pytest.mark.parametrize(
    ("corrupt", "key_term"),
    [
        (lambda report: report["environment"].update(torch="1.0"), "different environments"),
        (lambda report: report["shard"].update(cases=["x"]), "different runs"),
        (lambda report: report.update(interrupted=True), "interrupted"),
        (lambda report: report.update(cases=[]), "exactly once"),
        (lambda report: report.update(shard=None), "without --shard"),
        (lambda report: report["shard"].update(count=10**12), "shard.count"),
        (lambda report: report["shard"].update(index=3), "shard 3 of 2"),
        (lambda report: report["shard"].update(index=0), "shard.index"),
        (lambda report: report.update(extra=json.loads("[" * 400 + "]" * 400)), "nesting"),
        (lambda report: report.update(runs=[]), "different runs"),
        (lambda report: report.update(schema=2), "schema 2"),
        (lambda report: report.pop("environment"), "not a report of a run"),
    ],
)
def test_merge_refuses_a_shard_that_does_not_belong(ddprepro, shards, tmp_path, corrupt, key_term):
    report = json.loads(shards[1].read_text())
    corrupt(report)
    (tmp_path / "corrupted.json").write_text(json.dumps(report))
    assert_usage_error(ddprepro("merge", shards[0], tmp_path / "corrupted.json"), key_term)


@pytest.mark.parametrize(
    ("shard", "key_term"),
    [
        ({"index": 1, "count": 1, "cases": []}, "no cases"),
        ({"index": 1, "count": 999_999, "cases": ["a"]}, "and 999978 more"),
        (None, "no cases"),
    ],
)
@pytest.mark.parametrize("as_matrix", [False, True])
def test_merge_refuses_reports_with_no_cases(ddprepro, shards, tmp_path, shard, key_term, as_matrix):
    report = {"schema": 1, "runs": []} if as_matrix else json.loads(shards[0].read_text()) | {"cases": []}
    (tmp_path / "empty.json").write_text(json.dumps(report | {"shard": shard}))
    assert_usage_error(ddprepro("merge", tmp_path / "empty.json"), key_term)
