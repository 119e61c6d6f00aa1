"""Tests of the comparison between consecutive torch versions of a matrix."""

import pytest

from ddprepro.reproduce.results.model import CaseResult, Environment, MatrixReport, RunReport, ScriptResult
from ddprepro.reproduce.results.version_changes import compare_versions

pytestmark = pytest.mark.quick


def run(torch, behaviour, fix="succeeded"):
    scripts = [
        ScriptResult(name="broken", outcome="unexpected", behaviour=behaviour, seen=f"seen on {torch}"),
        ScriptResult(name="fixed", outcome=fix, seen="the fix"),
    ]
    case = CaseResult(id="example", verdict="wrong_failure", reason="", seconds=0, scripts=scripts)
    return RunReport(environment=Environment.unbuilt(torch, 2), cases=[case])


def changes(*runs):
    return [
        [(change.kind, change.seen) for change in comparison.changes]
        for comparison in compare_versions(MatrixReport(runs=runs))
    ]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("error", "success", [("gone", "seen on 1")]),
        ("silent", "success", [("gone", "seen on 1")]),
        ("success", "hang", [("new", "seen on 2")]),
        ("success", "silent", [("new", "seen on 2")]),
        ("error", "silent", [("turned_silent", "seen on 2")]),
        ("silent", "error", [("other", "seen on 2")]),
        ("hang", "error", [("other", "seen on 2")]),
        ("error", "error", []),
    ],
)
def test_each_change_of_behaviour_is_classified(before, after, expected):
    assert changes(run("1", before), run("2", after)) == [expected]


def test_a_fix_that_stops_working():
    assert changes(run("1", "error"), run("2", "error", fix="unexpected")) == [[("fix_broke", "fixed: the fix")]]
    assert changes(run("1", "error", fix="not_run"), run("2", "error", fix="unexpected")) == [[]]


def test_a_version_on_which_nothing_ran_is_left_out():
    assert changes(run("1", "error"), run("2", None), run("3", "success")) == [[("gone", "seen on 1")]]


def test_a_different_error_is_a_change_only_if_both_reports_identify_the_error():
    runs = [run(torch, "error") for torch in "1234"]
    for report, form in zip(runs, ["SIGSEGV", "SIGSEGV", "SIGABRT", None], strict=True):
        report.cases[0].scripts[0].form = form
    assert changes(*runs) == [[], [("other", "seen on 3")], []]


@pytest.mark.parametrize(("python", "differences"), [("3.9.1", []), ("3.10.0", ["Python (3.9, then 3.10)"])])
def test_a_different_python_version_is_reported(python, differences):
    runs = run("1", "success"), run("2", "error")
    runs[0].environment.python, runs[1].environment.python = "3.9.18", python
    assert compare_versions(MatrixReport(runs=runs))[0].also_differs == differences
