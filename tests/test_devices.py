"""`check`, `attach` and `compare` give the same answers on the stand-in device as on the CPU. It is not a GPU."""

import re

import pytest
from builders import FORKED
from rule_tools import needs_stand_in

from tools.device_trials import TRIALS, describe_report, run_trial

pytestmark = needs_stand_in
# The probe finds these in another way on a device. For the other trials, the rules' own tests cover the CPU.
ALSO_ON_THE_CPU = {"check nan_input", "check late_nan", "check last_nan", "check stuck_hook", "check stuck_function"}


def comparable(finding):
    """Leave out what depends on time, such as which rank failed first, and the kill, which needs the CPU."""
    message = re.sub(r"\d+ s\.| ddprepro killed the job\.|(?<=Error in rank )\d", "", finding["message"])
    return finding["case"], finding["location"], message


@pytest.mark.parametrize("trial", [trial for trial in TRIALS if not trial.needs_cuda], ids=lambda trial: trial.name)
def test_the_answer_on_the_device(trial, tmp_path, request):
    if trial.command == "attach":
        request.getfixturevalue("ptrace")
    on_device = run_trial(trial, "standin", FORKED, tmp_path / "standin")
    assert describe_report(on_device, trial) == trial.answer
    if trial.name in ALSO_ON_THE_CPU:
        on_cpu = run_trial(trial, "cpu", FORKED, tmp_path / "cpu")
        assert describe_report(on_cpu, trial) == trial.answer
        assert list(map(comparable, on_device["findings"])) == list(map(comparable, on_cpu["findings"]))
