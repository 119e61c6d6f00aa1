"""Cases of real projects: without a fix, with arguments, with a fix in another file, and with a finding of `check`."""

import subprocess
import sys

import pytest
from builders import HEALTHY, JOIN, KEY_ERROR, TRAIN, assert_usage_error, cases_of, script

from ddprepro.catalog.case import load_case
from ddprepro.errors import UsageError

QUIET_FIX = HEALTHY.replace('print(f"rank {rank} done")\n', "")
USES_SETTINGS = "import sys, settings\nsettings.VALUES[sys.argv[1]]\n" + QUIET_FIX
IN_A_RANK = KEY_ERROR.replace("launcher", "rank")
TRAINS_ON_DATA = f"""{JOIN}
data = torch.arange(256.0).reshape(128, 2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
while True:
    for batch in torch.utils.data.DataLoader(data, 4, sampler=SAMPLER):
        model(batch).sum().backward()
        optimizer.step()
"""
SAME_SAMPLES = 'steps = 12\n[[expect]]\nkind = "finding"\nrule = "same_samples"\n'


def write(folder, toml, files, launcher="torchrun"):
    for name, text in (files | {"case.toml": f'title = "t"\nlauncher = "{launcher}"\ndevice = "cpu"\n{toml}'}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    project = {"broken.py": USES_SETTINGS, "settings.py": "VALUES = {'lr': 1}\n"}
    with_argument = f'args = ["no such setting"]\n{IN_A_RANK}'
    write(root / "no_fix", with_argument, project)
    write(root / "fix_in_module", with_argument, project | {"fixed/settings.py": "VALUES = {'no such setting': 1}\n"})
    write(root / "bad_fix_in_module", with_argument, project | {"fixed/settings.py": "VALUES = {}\n"})
    write(root / "fix_in_arguments", f'{with_argument}[scripts.fixed]\nfile = "broken.py"\nargs = ["lr"]', project)
    reads_variable = "import os\n{'lr': 1}[os.environ['NAME']]\n"
    variables = f'env = {{ NAME = "no such setting" }}\ntrains = false\nprocess_group = false\n{KEY_ERROR}'
    fix = '[scripts.fixed]\nfile = "broken.py"\nenv = { NAME = "lr" }'
    write(root / "fix_in_variable", variables + fix, {"broken.py": reads_variable}, "python")
    needs_data = f'[requires]\nfiles = ["data/names"]\n{KEY_ERROR}'
    reads_data = {"broken.py": "{}[open('data/names').read()]"}
    write(root / "data_missing", needs_data, reads_data, "python")
    write(root / "data_present", needs_data, reads_data | {"data/names": "no such setting"}, "python")
    in_data = {"broken.py": "open('data/big')\n{'lr': 1}[open('data/names').read()]", "data/big": ""}
    in_data |= {"data/names": "no such setting", "fixed/data/names": "lr"}
    write(
        root / "fix_in_data",
        f"trains = false\nprocess_group = false\n{needs_data.replace('/names', '')}",
        in_data,
        "python",
    )
    leaves_early = {"broken.py": "{}['no such setting']\n" + HEALTHY, "fixed.py": JOIN + TRAIN + "os._exit(0)"}
    write(root / "done_is_in_the_source", IN_A_RANK, leaves_early)
    unsharded = {"broken.py": TRAINS_ON_DATA.replace("SAMPLER", "None")}
    sharded = TRAINS_ON_DATA.replace("SAMPLER", "torch.utils.data.DistributedSampler(data)")
    write(root / "finding", SAME_SAMPLES, unsharded | {"fixed.py": sharded})
    write(root / "finding_stays", SAME_SAMPLES, unsharded | {"fixed.py": unsharded["broken.py"]})
    write(root / "finding_unchecked", SAME_SAMPLES, unsharded | {"fixed.py": QUIET_FIX})
    write(root / "finding_absent", SAME_SAMPLES, {"broken.py": sharded})
    return root


@pytest.fixture(scope="module")
def results(ddprepro, folder):
    return cases_of(ddprepro("run-all", "--cases-dir", folder, "--json", "-"))


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("no_fix", "reproduced", "has no fix yet"),
        ("fix_in_module", "reproduced", "2 ranks took 1 optimizer step"),
        ("bad_fix_in_module", "fix_failed", "KeyError"),
        ("fix_in_arguments", "reproduced", "2 ranks took 1 optimizer step"),
        ("fix_in_variable", "reproduced", "finished without an error"),
        ("data_missing", "skipped", "needs data/names in the case's folder"),
        ("data_present", "reproduced", "no such setting"),
        ("fix_in_data", "reproduced", "finished without an error"),
        ("done_is_in_the_source", "fix_failed", "never printed 'rank N done'"),
        ("finding", "reproduced", "2 ranks took 12 optimizer steps"),
        ("finding_stays", "fix_failed", "same_samples at fixed.py"),
        ("finding_unchecked", "fix_failed", "too little for the rule same_samples"),
        ("finding_absent", "not_reproduced", "did not fail"),
    ],
)
def test_verdict(results, name, verdict, words):
    case = results[name]
    assert case["verdict"] == verdict, case
    assert words in case["reason"] + case["scripts"][-1]["seen"]


@pytest.mark.parametrize(("name", "status"), [("broken", 1), ("fixed", 0)])
def test_the_command_that_is_shown_runs_the_script_with_its_arguments_and_files(results, name, status, tmp_path):
    command = script(results["fix_in_module"], name)["command"].replace("--nproc", "--standalone --nproc")
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "no such setting" in result.stderr) == (status, bool(status))


def test_the_pytest_plugin_takes_a_case_that_has_no_fix(folder):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--ddprepro", "no_fix"]
    assert "1 passed" in subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_fix", "no fix yet"),
        ("fix_in_module", "+VALUES = {'no such setting': 1}"),
        ("fix_in_arguments", "+ arguments: lr"),
    ],
)
def test_explain_shows_the_fix_wherever_it_is(ddprepro, folder, name, words):
    assert words in ddprepro("explain", folder / name).stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    ("toml", "words"),
    [
        (f'{KEY_ERROR}[scripts.fixed]\ndoes = "x"', "lacks its script"),
        (f'[requires]\nfiles = ["../secret"]\n{KEY_ERROR}', "not a path inside"),
        (f'env = {{ "A=B" = "1" }}\n{KEY_ERROR}', "env"),
        (f"args = [1]\n{KEY_ERROR}", "args"),
    ],
)
def test_a_mistake_in_the_new_keys_is_named(tmp_path, toml, words):
    with pytest.raises(UsageError, match=words):
        load_case(write(tmp_path, toml, {"broken.py": ""}))


def test_an_unknown_rule_is_a_usage_error(ddprepro, tmp_path):
    case = write(tmp_path / "case", SAME_SAMPLES.replace("same_samples", "same_sample"), {"broken.py": ""}, "python")
    assert_usage_error(ddprepro("run", case), "did you mean 'same_samples'")
