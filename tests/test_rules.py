"""Tests of what all rules have in common, and of how their results become a report. rules/ tests each rule."""

import graphlib
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from builders import CLI, ROOT
from rule_tools import catalog, deadlocked, findings, internal_errors, recording, wait, weights

from ddprepro.check import required_evidence, rules
from ddprepro.check.analysis import analyse
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rules import all_rules, find_rule
from ddprepro.probe.protocol import NotChecked, ProbeError, Progress

pytestmark = pytest.mark.quick

RECORDINGS = ROOT / "tests" / "stored" / "1" / "recordings"
LATE_PARAMETER = recording(*weights({"w": [1.0]}, {"w": [2.0]}, late="w"))
NEW_RULE = '''\
"""It is slow on GPUs."""
from ddprepro.check import required_evidence
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rule import Rule
from ddprepro.probe.protocol import ProcessGroupInitialized

def find(recording):
    if any(joined.backend == "gloo" for joined in recording.events_of(ProcessGroupInitialized)):
        yield RuleResult("the ranks use gloo", None)

RULE = Rule(kind="advice", title="On gloo", fix="Use NCCL.", checks="the backend",
            needs=required_evidence.PROCESS_GROUP, example="uses_gloo")
'''


def test_each_module_is_named_for_its_rule():
    assert sorted(rule.id for rule in all_rules()) == [module.name for module in pkgutil.iter_modules(rules.__path__)]


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.id)
def test_a_rule_lists_its_cases_and_has_tests(rule):
    case_ids = {item.id for item in catalog()}
    assert rule.id not in case_ids and rule.explanation
    assert set(rule.cases) <= case_ids
    assert set(rule.supersedes) <= {other.id for other in all_rules() if rule.id not in other.supersedes}
    source = (ROOT / "ddprepro" / "check" / "rules" / f"{rule.id}.py").read_text().partition("RULE = ")[0]
    assert case_ids & set(re.findall(r'(?<!== )"(\w+)"', source)) == set(rule.cases)
    tests = (ROOT / "tests" / "rules" / f"test_{rule.id}.py").read_text()
    assert "mark.quick" in tests and "assert_matches_example(" in tests


def test_no_rules_supersede_each_other_in_a_cycle():
    graphlib.TopologicalSorter({rule.id: rule.supersedes for rule in all_rules()}).prepare()


def test_a_new_rule_needs_only_one_module(tmp_path):
    shutil.copytree(ROOT / "ddprepro", tmp_path / "ddprepro")
    (tmp_path / "cases").symlink_to(ROOT / "cases")
    (tmp_path / "ddprepro" / "check" / "rules" / "uses_gloo.py").write_text(NEW_RULE)

    def run_copy(*arguments):
        return subprocess.run([*CLI, *arguments], cwd=tmp_path, capture_output=True, text=True)

    result = run_copy("check", "--from", RECORDINGS / "hang", "--ignore=collective_skipped", "--json=-")
    report = json.loads(result.stdout)
    assert (result.returncode, report["findings"], report["checked"][-1]) == (0, [], "the backend")
    assert [(advice["rule"], advice["fix"]) for advice in report["advice"]] == [("uses_gloo", "Use NCCL.")]
    assert "Advice: uses_gloo" in result.stderr
    assert "It is slow on GPUs." in run_copy("explain", "uses_gloo").stdout


def test_a_rule_that_crashes_is_not_checked_and_supersedes_nothing():
    def find(_):
        yield RuleResult("half way", None)
        raise KeyError("x")

    with_crash = [replace(rule, find=find) if rule.id == "parameters_outside_ddp" else rule for rule in all_rules()]
    report = analyse(LATE_PARAMETER, catalog(), rules=with_crash)
    assert [finding.rule for finding in report.findings] == ["parameters_differ"]
    (error,) = internal_errors(report.not_checked)
    assert "parameters_outside_ddp" in error and "KeyError: 'x'" in error
    assert not any(line.startswith(find_rule("parameters_outside_ddp").checks) for line in report.checked)


def test_the_finding_of_an_ignored_rule_does_not_come_back_under_another_rule():
    assert analyse(LATE_PARAMETER, catalog(), ignored=["parameters_outside_ddp"]).findings == []


@pytest.mark.parametrize(
    ("event", "ending", "lost_rules"),
    [
        (ProbeError("crossing", "TypeError: no"), "shared tensors: TypeError: no", ["parameters_shared"]),
        (ProbeError("stopping", "TypeError: no"), "step limit: TypeError: no", []),
        (NotChecked("parameters", "local SGD"), "Parameters: local SGD", []),
    ],
)
def test_a_problem_in_a_topic_affects_only_the_rules_that_need_it(event, ending, lost_rules):
    events = weights({"w": [1.0]}, {"w": [1.0]})
    whole, report = (analyse(recording(*events, *more), catalog()) for more in ([], [(0, event)]))
    (reason,) = set(report.not_checked) - set(whole.not_checked)
    assert reason.endswith(ending)
    assert [line for line in whole.checked if line not in report.checked] == [
        find_rule(name).checks for name in lost_rules
    ]


@pytest.mark.parametrize(("batches", "text"), [(None, "0 batches."), (1, "1 batch."), (2, "2 batches.")])
def test_loop_left_early_counts_batches_in_correct_english(batches, text):
    states = wait(0, "barrier", 9, Progress(batches, True)), wait(1, "backward", 4, Progress(3))
    (finding,) = findings(deadlocked(*states))
    assert finding.evidence[-1].endswith(text)


def test_strict_fails_until_each_rule_that_could_not_run_is_ignored(ddprepro):
    command = ["--json=-", "--", sys.executable, "-c", "pass"]
    assert ddprepro("check", *command).returncode == 0
    strict = ddprepro("check", "--strict", *command)
    unchecked = json.loads(strict.stdout)["unchecked_rules"]
    assert (strict.returncode, ", ".join(unchecked) in strict.stderr) == (1, True)
    assert unchecked == [
        rule.id
        for rule in all_rules()
        if required_evidence.PROCESS_GROUP in rule.needs.with_prerequisites() and rule.needs.applies(recording())
    ]
    assert ddprepro("check", "--strict", *(f"--ignore={name}" for name in unchecked), *command).returncode == 0


def test_explain_shows_a_rule_with_its_example_even_beside_a_folder_of_that_name(ddprepro, tmp_path):
    (tmp_path / "parameters_differ").mkdir()
    shown = ddprepro("explain", "parameters_differ", cwd=tmp_path).stdout
    assert all(line.strip() in shown for line in find_rule("parameters_differ").example.splitlines())
