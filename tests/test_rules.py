"""What holds for every rule, and how their findings become a report. Each one's own tests are in rules/."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from builders import CLI, ROOT
from rule_tools import catalog, recording, weights

from ddprepro.check import required_evidence, rules
from ddprepro.check.analysis import analyse
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rules import all_rules, find_rule
from ddprepro.probe.protocol import NotChecked, ProbeError

pytestmark = pytest.mark.quick

RECORDINGS = ROOT / "tests" / "stored" / "1" / "recordings"
LATE = recording(*weights({"w": [1.0]}, {"w": [2.0]}, late="w"))
NEW_RULE = """\
from ddprepro.check import required_evidence
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rule import Rule
from ddprepro.probe.protocol import ProcessGroupInitialized

def find(recording):
    if any(joined.backend == "gloo" for joined in recording.of(ProcessGroupInitialized)):
        yield RuleResult("the ranks use gloo", None)

RULE = Rule(id="uses_gloo", kind="advice", title="On gloo", explanation="It is slow on GPUs.", fix="Use NCCL.",
            checks="the backend", needs=required_evidence.GROUP, example="uses_gloo", find=find)
"""


def test_each_module_is_named_for_its_rule():
    assert sorted(rule.id for rule in all_rules()) == [module.name for module in pkgutil.iter_modules(rules.__path__)]


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.id)
def test_lint(rule):
    known = {one.id for one in catalog()}
    assert rule.id not in known
    assert set(rule.cases) <= known
    assert set(rule.supersedes) <= {other.id for other in all_rules() if rule.id not in other.supersedes}
    source = (ROOT / "ddprepro" / "check" / "rules" / f"{rule.id}.py").read_text().partition("RULE = ")[0]
    assert known & set(re.findall(r'(?<!== )"(\w+)"', source)) == set(rule.cases)
    tests = (ROOT / "tests" / "rules" / f"test_{rule.id}.py").read_text()
    assert "mark.quick" in tests and "assert_matches_example(" in tests


def test_a_new_rule_is_one_module(tmp_path):
    shutil.copytree(ROOT / "ddprepro", tmp_path / "ddprepro")
    (tmp_path / "cases").symlink_to(ROOT / "cases")
    (tmp_path / "ddprepro" / "check" / "rules" / "uses_gloo.py").write_text(NEW_RULE)

    def copy(*arguments):
        return subprocess.run([*CLI, *arguments], cwd=tmp_path, capture_output=True, text=True)

    result = copy("check", "--from", RECORDINGS / "hang", "--ignore=collective_skipped", "--json=-")
    report = json.loads(result.stdout)
    assert (result.returncode, report["findings"], report["checked"][-1]) == (0, [], "the backend")
    assert [(one["rule"], one["fix"]) for one in report["advice"]] == [("uses_gloo", "Use NCCL.")]
    assert "Advice: uses_gloo" in result.stderr
    assert "It is slow on GPUs." in copy("explain", "uses_gloo").stdout


def test_a_rule_that_raises_is_a_check_not_made_and_what_it_would_supersede_shows():
    def find(_):
        yield RuleResult("half way", None)
        raise KeyError("x")

    spoilt = [replace(rule, find=find) if rule.id == "parameters_outside_ddp" else rule for rule in all_rules()]
    report = analyse(LATE, catalog(), rules=spoilt)
    assert [finding.rule for finding in report.findings] == ["parameters_differ"]
    assert "parameters_outside_ddp: the rule failed (KeyError: 'x')" in report.not_checked
    assert not any(line.startswith("parameters") for line in report.checked)


def test_an_ignored_rule_s_fault_does_not_come_back_under_another_name():
    assert analyse(LATE, catalog(), ignored=["parameters_outside_ddp"]).findings == []


@pytest.mark.parametrize(
    ("event", "said", "lost"),
    [
        (ProbeError("crossing", "no"), "shared tensors: the probe failed (no)", ["shared storage"]),
        (ProbeError("stopping", "no"), "step limit: the probe failed (no)", []),
        (NotChecked("parameters", "local SGD"), "parameters: local SGD", []),
    ],
)
def test_what_was_checked_follows_from_the_rules_needs(event, said, lost):
    events = weights({"w": [1.0]}, {"w": [1.0]})
    whole, report = (analyse(recording(*events, *more), catalog()) for more in ([], [(0, event)]))
    assert set(report.not_checked) - set(whole.not_checked) == {said}
    assert [line for line in whole.checked if line not in report.checked] == lost


def test_strict_fails_until_each_rule_that_could_not_be_applied_is_ignored(ddprepro):
    command = ["--json=-", "--", sys.executable, "-c", "pass"]
    assert ddprepro("check", *command).returncode == 0
    strict = ddprepro("check", "--strict", *command)
    unchecked = json.loads(strict.stdout)["unchecked_rules"]
    assert (strict.returncode, ", ".join(unchecked) in strict.stderr) == (1, True)
    assert unchecked == [rule.id for rule in all_rules() if required_evidence.GROUP in rule.needs.lineage()]
    assert ddprepro("check", "--strict", *(f"--ignore={name}" for name in unchecked), *command).returncode == 0


def test_explain_shows_a_rule_with_its_sample_even_beside_a_folder_of_that_name(ddprepro, tmp_path):
    (tmp_path / "parameters_differ").mkdir()
    shown = ddprepro("explain", "parameters_differ", cwd=tmp_path).stdout
    assert all(line.strip() in shown for line in find_rule("parameters_differ").example.splitlines())
