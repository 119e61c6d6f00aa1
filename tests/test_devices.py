"""`check`, `attach` and `compare` give the same answers on the stand-in device as on the CPU. It is not a GPU."""

import re

import pytest
from builders import FORKED, needs_ptrace
from rule_tools import needs_stand_in

from tools.device_trials import TRIALS, describe_report, run_trial

pytestmark = needs_stand_in


def as_parameter(trial):
    return pytest.param(trial, id=trial.name, marks=[needs_ptrace] if trial.command == "attach" else [])


def without_seconds(finding):
    return finding["case"], finding["location"], re.sub(r"\d+ s\.| ddprepro killed the job\.", "", finding["message"])


@pytest.mark.parametrize("trial", [as_parameter(trial) for trial in TRIALS if not trial.needs_cuda])
def test_the_answer_is_the_same_as_on_the_cpu(trial, tmp_path):
    on_cpu, on_device = (run_trial(trial, device, FORKED, tmp_path / device) for device in ("cpu", "standin"))
    assert [describe_report(report, trial) for report in (on_cpu, on_device)] == [trial.answer] * 2
    assert list(map(without_seconds, on_device["findings"])) == list(map(without_seconds, on_cpu["findings"]))
