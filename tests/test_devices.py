"""`check`, `attach` and `compare` give the same answers on the stand-in device as on the CPU. It is not a GPU."""

import re

import pytest
from builders import FORKED
from rule_tools import needs_stand_in

from tools.device_trials import TRIALS, describe_report, run_trial

pytestmark = needs_stand_in


def comparable(finding):
    """Leave out what depends on time, such as which rank failed first, and the kill, which needs the CPU."""
    message = re.sub(r"\d+ s\.| ddprepro killed the job\.|(?<=Error in rank )\d", "", finding["message"])
    return finding["case"], finding["location"], message


@pytest.mark.parametrize("trial", [trial for trial in TRIALS if not trial.needs_cuda], ids=lambda trial: trial.name)
def test_the_answer_is_the_same_as_on_the_cpu(trial, tmp_path, request):
    if trial.command == "attach":
        request.getfixturevalue("ptrace")
    on_cpu, on_device = (run_trial(trial, device, FORKED, tmp_path / device) for device in ("cpu", "standin"))
    assert [describe_report(report, trial) for report in (on_cpu, on_device)] == [trial.answer] * 2
    assert list(map(comparable, on_device["findings"])) == list(map(comparable, on_cpu["findings"]))
