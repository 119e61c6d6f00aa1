"""Tests of the verdict that opens the summary of `check`, and of the table of checks that ends it."""

import io
import re
from dataclasses import replace
from typing import get_args

import pytest
from builders import ROOT
from rule_tools import catalog, ddp, recording, step_inputs, wait, weights

from ddprepro import api
from ddprepro.check import required_evidence
from ddprepro.check.analysis import analyse
from ddprepro.check.report import CheckStatus, TableRow
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rules import all_rules, find_rule
from ddprepro.check.summary_text import verdict
from ddprepro.cli.printer import Printer
from ddprepro.cli.screens.check import show_report
from ddprepro.evidence.model import Stall
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.error_topics import Topic
from ddprepro.probe.protocol import (
    DistributedLoad,
    NotChecked,
    OptimizerStepped,
    PipelineStageCreated,
    ProbeError,
    ProcessGroupInitialized,
    RngStates,
)

pytestmark = pytest.mark.quick

RECORDINGS = ROOT / "tests" / "stored" / "1" / "recordings"
LABELS = {rule.checks for rule in all_rules() if rule.needs.applies(recording())} - {""}
MISSING = required_evidence.RequiredEvidence("nothing", missing_reason=lambda _: "The data is missing.")
PROBLEM = RuleResult("Something is wrong.", "train.py:1")


def rule(name, *results, checks=None, needs=required_evidence.PROCESS_GROUP, kind="silent", **fields):
    """Return a rule that has these results. By default it is the only rule of a check that has the rule's name."""
    texts = {"title": "", "example": ""}
    return Rule(id=name, kind=kind, checks=checks or name, needs=needs, find=lambda _: results, **texts, **fields)


def report_of(*rules, events=(), ignored=(), **node):
    return analyse(recording(*events, **node), catalog(), ignored, rules)


def passing(count):
    return [rule(f"passes{number}") for number in range(count)]


def statuses(report, label):
    return {row.status for row in report.table if label in (check.partition(" (")[0] for check in row.checks)}


def summary(report, command="check"):
    stream = io.StringIO()
    show_report(Printer(stream), report, command)
    return re.sub(r"\x1b\[\d+m", "", stream.getvalue())


@pytest.mark.parametrize(
    ("rules", "text", "severity"),
    [
        (passing(4), "no findings in 4 of 4 checks", "passed"),
        ([*passing(3), rule("a", needs=MISSING)], "no findings in 3 of 4 checks; 1 could not run", "passed"),
        ([*passing(2), rule("a", needs=MISSING)], "no findings in 2 of 3 checks; 1 could not run", "warning"),
        ([rule("a", needs=MISSING)], "nothing checked; 0 of 1 checks ran", "warning"),
        ([*passing(3), rule("a", PROBLEM, kind="advice")], "no findings in 4 of 4 checks; 1 gave advice", "warning"),
        ([*passing(1), rule("a", PROBLEM), rule("b", needs=MISSING)], "1 finding; 2 of 3 checks ran", "failed"),
    ],
)
def test_the_verdict_counts_the_checks(rules, text, severity):
    assert verdict(report_of(*rules)) == (text, severity)


@pytest.mark.parametrize(
    "options",
    [
        {"ending": "interrupted"},
        {"ending": "cut_off", "returncode": None},
        {"ending": "timeout", "returncode": None},
        {"returncode": 1},
        {"evidence_lost": "the disk was full"},
        {"events": [(0, ProbeError(Topic.STEP_LIMIT, "TypeError: no"))]},
        {"events": [(0, ProcessGroupInitialized(0, 4, "gloo"))]},
    ],
    ids=["interrupted", "cut off", "timeout", "failed", "evidence lost", "probe error", "missing ranks"],
)
def test_the_verdict_is_a_warning_if_the_job_or_its_recording_is_incomplete(options):
    assert verdict(report_of(*passing(4), **options))[1] == "warning"


def test_the_verdict_passes_after_steps_but_not_if_strict_fails():
    report = report_of(*passing(3), rule("a", needs=MISSING), ending="steps", returncode=None)
    assert (verdict(report)[1], verdict(replace(report, strict=True))[1]) == ("passed", "warning")


def test_checks_that_lack_the_same_data_share_one_row():
    report = report_of(rule("a", needs=MISSING), rule("b"), rule("c", needs=MISSING), rule("d", checks="b"))
    assert report.table == [TableRow("not checked", "The data is missing.", ["a", "c"]), TableRow("passed", "", ["b"])]
    assert (report.as_data()["checked"], report.as_data()["not_checked"]) == (["b"], ["The data is missing."])


@pytest.mark.parametrize(
    ("other", "status"),
    [
        (rule("other", PROBLEM, checks="a"), "failed"),
        (rule("other", PROBLEM, checks="a", needs=MISSING), "failed"),
        (rule("other", PROBLEM, checks="a", kind="advice"), "advice"),
        (rule("other", replace(PROBLEM, is_advice=True), checks="a"), "advice"),
        (rule("other", checks="a", needs=MISSING), "not checked"),
    ],
)
def test_a_check_passes_only_if_all_of_its_rules_pass(other, status):
    assert statuses(report_of(rule("a"), other), "a") == {status}


def test_a_check_whose_finding_is_superseded_fails_and_names_the_rule_that_is_reported():
    rules = rule("a", PROBLEM), rule("b", PROBLEM, supersedes=("a",)), rule("c", PROBLEM, supersedes=("b",))
    assert report_of(*rules).table == [TableRow("failed", "see c", ["a", "b", "c"])]
    assert report_of(*rules, ignored=["c"]).table == [TableRow("ignored", "--ignore c", ["a", "b", "c"])]


@pytest.mark.parametrize(("results", "status"), [([], "passed"), ([PROBLEM], "ignored")])
def test_an_ignored_rule_is_shown_and_its_finding_keeps_its_check_from_passing(results, status):
    report = report_of(rule("a"), rule("other", *results, checks="a"), *passing(1), ignored=["other"])
    assert statuses(report, "a") == {status}
    assert re.search(r"(?m)^  ignored .*--ignore other$", summary(report))
    assert verdict(report)[0].endswith("1 of 2 checks; 1 ignored" if results else "2 of 2 checks")


@pytest.mark.parametrize("topic", sorted({topic for rule in all_rules() for topic in rule.needs.topics}))
def test_no_check_passes_if_the_probe_cannot_record_a_topic_that_it_needs(topic):
    error = ProbeError(topic.value, "torch 2.17.0 has no torch.x.y")
    features = (
        OptimizerStepped(observes_modules=True),
        PipelineStageCreated(0, 2, [0, 1]),
        DistributedLoad([], {}, None),
    )
    report = analyse(
        recording(*weights({"w": [1.0]}, {"w": [1.0]}), *((0, each) for each in (*features, error))), catalog()
    )
    for real_rule in all_rules():
        if real_rule.checks and any(topic in evidence.topics for evidence in real_rule.needs.with_prerequisites()):
            assert statuses(report, real_rule.checks) == {"not checked"}
    assert summary(report).count(error.message) == 1


def test_something_that_the_probe_left_out_is_a_limitation():
    event = NotChecked(Topic.PARAMETERS.value, "Only the first 8 optimizers were compared.")
    report = analyse(recording(*weights({"w": [1.0]}, {"w": [1.0]}), (0, event)), catalog())
    assert TableRow("limitation", f"Parameters: {event.message}", []) in report.table
    assert statuses(report, find_rule("parameters_differ").checks) == {"passed"}


@pytest.mark.parametrize(("steps", "status"), [((2, 4), "not checked"), ((2, 4, 6), "passed")])
def test_random_numbers_need_three_steps_that_start_no_epoch(steps, status):
    events = [(rank, RngStates(ddp(rank), step, {}, None, None)) for step in steps for rank in (0, 1)]
    report = analyse(recording(*events), catalog())
    assert statuses(report, find_rule("same_random_numbers").checks) == {status}
    assert any("RNG" in reason and "epoch" in reason for reason in report.not_checked) == (status == "not checked")


@pytest.mark.parametrize(("ranks", "status"), [({0}, "not checked"), ({0, 1}, "passed")])
def test_buffer_updates_need_two_recorded_ranks(ranks, status):
    events = weights({"w": [1.0]}, {"w": [1.0]}, inputs=[step_inputs()] * 2)
    report = analyse(recording(*((rank, event) for rank, event in events if rank in ranks)), catalog())
    assert statuses(report, find_rule("buffers_differ").checks) == {status}


def test_exceptions_are_still_checked_if_unused_parameters_cannot_be_named():
    error = ProbeError(Topic.UNUSED_PARAMETERS.value, "TypeError: no")
    report = analyse(recording((0, error)), catalog())
    assert "parameters_unused" in report.unchecked_rules and "job_failed" not in report.unchecked_rules
    assert statuses(report, "exceptions") == {"passed"}
    assert [row.status for row in report.table if error.message in row.explanation] == ["limitation"]


@pytest.mark.parametrize("name", ["deadlock", "stalled"])
@pytest.mark.parametrize(("fault", "status"), [(None, "passed"), ("OSError: no", "not checked")])
def test_hangs_are_not_checked_if_the_stack_snapshots_could_not_be_read(name, fault, status):
    assert statuses(analyse(recording(watch_fault=fault), catalog()), find_rule(name).checks) == {status}


@pytest.mark.parametrize("name", ["hang", "calls"])
def test_no_check_about_hangs_passes_in_a_job_that_was_killed_in_a_deadlock(name):
    report = api.check_recordings(RECORDINGS / name)
    assert (report.ending, len(report.findings)) == ("deadlock", 1)
    assert [statuses(report, find_rule(rule_id).checks) for rule_id in ("deadlock", "stalled")] == [{"failed"}] * 2


@pytest.mark.parametrize("names", ["hang", "calls", "spawn", "node0", "node0 node1"])
def test_the_table_of_a_stored_recording_is_short_and_complete(names):
    report = api.check_recordings([RECORDINGS / name for name in names.split()])
    table = summary(report).partition("\nChecks:\n")[2]
    assert len(table.splitlines()) <= 24
    assert all(label in table and len(statuses(report, label)) == 1 for label in LABELS)
    assert all(table.count(reason) == 1 and reason.endswith(".") for reason in report.not_checked)
    assert all(f"see {finding.rule}" in table for finding in report.findings)
    assert all(line[15:] in report.not_checked for line in table.splitlines() if len(line) > 80)
    shown = re.findall(r"(?m)^  (\w+(?: \w+)?)  ", table)
    assert shown == sorted(shown, key=get_args(CheckStatus).index)


@pytest.mark.parametrize(
    ("is_stuck", "word", "severity"), [(True, "stuck", "failed"), (False, "progressing", "passed")]
)
def test_attach_says_what_it_checked_and_does_not_list_the_checks_that_need_the_probe(is_stuck, word, severity):
    states = [replace(wait(rank, None, 5), world_size=2) for rank in (0, 1)]
    stalls = [Stall(states, 5.0, is_long=True)] if is_stuck else []
    report = analyse(Recording([Node("attached", waits=states, stalls=stalls)]), catalog())
    text, style = verdict(report)
    assert (text.partition(";")[0], "ranks 0-1" in text, style) == (word, True, severity)
    table = summary(report, "attach").partition("\nChecks:\n")[2]
    assert re.findall(r"(?m)^  (\w+(?: \w+)?)  ", table) == (["failed", "not checked"] if is_stuck else ["not checked"])
    assert find_rule("unpicklable_object").checks not in table
