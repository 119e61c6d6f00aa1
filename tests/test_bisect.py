"""Tests of `bisect` with real uv and a local index of tiny wheels. They do not run a real torch."""

import json
import math
import re
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from builders import CLI, KEY_ERROR, RAISES, assert_usage_error, is_alive, started, wait_until, write_case
from hypothesis import given, settings
from hypothesis import strategies as st
from local_index import FAKE_TORCH, make_index, write_wheel

from ddprepro.catalog.selection import find_case
from ddprepro.errors import UsageError
from ddprepro.reproduce.bisection.binary_search import bisect_releases
from ddprepro.reproduce.bisection.broken_script import BisectedScript
from ddprepro.reproduce.interpreters.environment_cache import stored_environments, use_environment
from ddprepro.reproduce.interpreters.extra_packages import parse_extras
from ddprepro.reproduce.interpreters.inspection import Interpreter, inspect_interpreter
from ddprepro.reproduce.interpreters.release_range import ReleaseRange, releases_in
from ddprepro.reproduce.options import RunOptions

RELEASES = ["2.4.0", "2.4.1", "2.5.0", "2.6.0", "2.9.0", "2.10.0"]
READ_VERSION = "import os, sys, time, torch\nversion = tuple(map(int, torch.__version__.split('.')))\n"

PYPROJECT_WITH_BACKEND = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
BUILD_BACKEND = """\
import glob, os, zipfile
def build_editable(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.pth", os.path.abspath("src"))
        needs = "".join(f"\\nRequires-Dist: {open(name).read()}" for name in glob.glob("requirements.txt"))
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1" + needs)
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    return "mine-1-py3-none-any.whl"
"""


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    index = make_index(tmp_path, monkeypatch)
    for version in RELEASES[3:]:
        write_wheel(index, "torch", version, FAKE_TORCH.format(version=version))
    return index


@pytest.fixture
def bisect(ddprepro, tmp_path):
    def run(*arguments):
        result = ddprepro("bisect", "--json", "-", *arguments, cwd=tmp_path)
        result.report = json.loads(result.stdout)
        result.answer = result.returncode, result.report["before"], result.report["after"]
        return result

    return run


def command(code):
    return "--", "python", "-c", READ_VERSION + code


@pytest.mark.quick
@settings(derandomize=True, deadline=None)
@given(st.data(), st.integers(2, 60))
def test_the_search_finds_the_change_in_a_logarithmic_number_of_steps(data, count):
    change = data.draw(st.integers(1, count - 1))
    unbuildable = data.draw(st.sets(st.integers(0, count - 1)))
    usable = [release for release in range(count) if release not in unbuildable]
    tried = []

    def behaviour_on(release, _):
        tried.append(release)
        return None if release in unbuildable else release < change

    if len(usable) > 1:
        older, newer = (
            [release for release in usable if release < change],
            [release for release in usable if release >= change],
        )
        assert bisect_releases(list(range(count)), behaviour_on) == ((older[-1], newer[0]) if older and newer else None)
        assert len(set(tried)) == len(tried)
        assert len(set(tried) - unbuildable) <= 2 + math.ceil(math.log2(count - 1))


def test_a_range_includes_all_patch_releases_at_each_end(index):
    write_wheel(index, "torch", "2.5.1", tag="cp38-none-any")
    write_wheel(index, "torch", "2.6.0rc1")
    assert releases_in(ReleaseRange.parse("2.4..2.5")) == ["2.4.0", "2.4.1", "2.5.0", "2.5.1"]
    assert releases_in(ReleaseRange.parse("v2.5.1..latest")) == ["2.5.1", "2.6.0", "2.9.0", "2.10.0"]


def test_bisect_follows_the_observed_behaviour_and_not_case_toml(bisect, tmp_path):
    reworded = "{}['no such setting' + torch.__version__]"
    broken = f"{READ_VERSION}if version < (2, 6):\n    {reworded}\n"
    case = write_case(tmp_path / "case", broken=broken, expect=f"{KEY_ERROR}torch = '<2.4.1'")
    result = bisect(case, "--torch", "2.4..2.10")
    assert result.answer == (0, "2.5.0", "2.6.0")
    assert result.report["schema"] == 1
    assert [run["torch"] for run in result.report["runs"]] == ["2.4.0", "2.10.0", "2.6.0", "2.5.0"]
    assert re.search(r"change.* 2\.6\.0", result.stderr)


def test_bisect_takes_a_case_that_has_arguments_and_no_fix(bisect, tmp_path):
    broken = f"{READ_VERSION}import sys\nif version < (2, int(sys.argv[1])):\n    {RAISES}\n"
    case = write_case(tmp_path / "case", broken=broken, top="args = ['6']")
    (case / "fixed.py").unlink()
    assert bisect(case, "--torch", "2.4..2.10").answer == (0, "2.5.0", "2.6.0")


def test_a_second_change_is_reported_and_a_release_too_old_for_the_script_is_not_built(bisect, tmp_path):
    broken = f"{READ_VERSION}if version < (2, 5):\n    {RAISES}\nassert version > (2, 9, 0)"
    case = write_case(tmp_path / "case", broken=broken, expect=f"{KEY_ERROR}[requires]\ntorch = '>2.4.0'")
    result = bisect(case, "--torch", "2.4..latest")
    assert result.answer == (0, "2.4.1", "2.5.0")
    assert "2.5.0..2.10.0" in result.stderr
    assert stored_environments("2.4.0") == []


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), signal.SIGABRT if version[2] else signal.SIGSEGV)",
        "threading.Thread(target=lambda: [][0] if version[2] else {}[0]).start()",
    ],
    ids=["signal", "thread"],
)
def test_bisect_and_matrix_distinguish_the_same_errors(bisect, ddprepro, tmp_path, ending):
    case = write_case(tmp_path / "case", broken=f"{READ_VERSION}import signal, threading\n{ending}")
    assert bisect(case, "--torch", "2.4..2.4").answer == (0, "2.4.0", "2.4.1")
    matrix = ddprepro("matrix", case, "--torch=2.4.0", "--torch=2.4.1", "--json", "-")
    (comparison,) = json.loads(matrix.stdout)["comparisons"]
    assert [change["kind"] for change in comparison["changes"]] == ["other"]


def test_a_package_that_never_compiles_ends_the_search_early(bisect, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"{PYPROJECT_WITH_BACKEND}[project]\nname = 'mine'\nversion = '1'")
    (tmp_path / "backend.py").write_text("def build_editable(*_, **__):\n    exit('no compiler here')")
    result = bisect("--torch", "2.4..2.10", "--with", ".", *command(""))
    assert result.answer == (2, None, None)
    assert result.stderr.count("Building ") == 3
    for term in ("3 releases", "2.5.0", "--with", "no compiler here"):
        assert term in result.report["error"]


def test_a_release_on_which_nothing_ran_has_no_logs(bisect, tmp_path):
    case = write_case(tmp_path / "case", expect=f"{KEY_ERROR}[requires]\npython = '<3'")
    result = bisect(case, "--torch", "2.4..2.4", "--log-dir", "logs")
    assert [run["logs"] for run in result.report["runs"]] == [[], []]


def test_a_command_runs_in_the_current_folder_with_one_environment_at_a_time(bisect, index, tmp_path):
    write_wheel(index, "mine", "1.0")
    code = """import glob, mine
with open('counts', 'a') as file:
    print(len(glob.glob(os.path.dirname(sys.prefix) + '/*/')), file=file)
if version >= (2, 9):
    os.abort()
"""
    result = bisect("--torch", "2.4..2.10", "--with", "mine", "--drop-envs", *command(code))
    assert result.answer == (0, "2.6.0", "2.9.0")
    assert set((tmp_path / "counts").read_text().split()) == {"1"}
    assert stored_environments() == []


def test_releases_that_cannot_be_built_or_tested_are_skipped_and_listed(bisect, index):
    for version in ("2.6.0", "2.10.0"):
        write_wheel(index, "torch", version, "import absent_library")
    result = bisect("--torch", "2.4.1..2.10", *command("sys.exit(125 if version == (2, 5, 0) else version < (2, 6))"))
    assert result.answer == (0, "2.4.1", "2.9.0")
    assert result.report["passed_over_between"] == ["2.5.0", "2.6.0"]
    assert re.search(r"change.* 2\.4\.1.* 2\.9\.0", result.stderr)
    assert "absent_library" in result.stderr


def test_a_command_that_hangs_fails(bisect):
    result = bisect("--torch", "2.4..2.4", "--timeout", "5", *command("time.sleep(600 * version[2])"))
    assert result.answer == (0, "2.4.0", "2.4.1")
    assert re.search("timed out.* 5 s", result.report["runs"][1]["seen"])


def test_exit_status_is_1_if_both_ends_behave_the_same(bisect):
    result = bisect("--torch", "2.4..2.10", *command("import forgotten"))
    assert result.answer == (1, None, None)
    assert "2.4.0 and 2.10.0" in result.stderr
    assert "No module named 'forgotten'" in result.stderr


def test_a_wrapper_that_starts_another_python_gets_a_warning(bisect):
    for python, has_warning in ((sys.executable, True), ("python", False)):
        result = bisect("--torch", "2.4..2.4", "--", "env", python, "-c", "pass")
        assert ("never started" in result.stderr) == has_warning


def test_a_with_folder_is_used_with_its_current_code(bisect, tmp_path):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT_WITH_BACKEND)
    (tmp_path / "backend.py").write_text(BUILD_BACKEND)
    (tmp_path / "src").mkdir()
    for works_on, answer in (("(2, 4, 0)", (0, "2.4.0", "2.4.1")), ("None", (1, None, None))):
        (tmp_path / "src" / "mine.py").write_text(f"works_on = {works_on}")
        code = "import mine; sys.exit(version != mine.works_on)"
        assert bisect("--torch", "2.4..2.4", "--with", ".[dev]", *command(code)).answer == answer


def test_a_with_folder_is_used_with_its_current_dependencies(index, tmp_path):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT_WITH_BACKEND)
    (tmp_path / "backend.py").write_text(BUILD_BACKEND)
    (tmp_path / "requirements.txt").write_text("absent")
    extras = parse_extras([str(tmp_path)])
    with pytest.raises(UsageError, match="absent"), use_environment("2.4.0", print, extras=extras):
        pass
    for needed in ("first", "second"):
        write_wheel(index, needed, "1.0")
        (tmp_path / "requirements.txt").write_text(needed)
        with use_environment("2.4.0", print, extras=extras) as python:
            subprocess.run([python, "-c", f"import {needed}"], check=True)


def test_a_result_that_does_not_repeat_stops_the_search(bisect):
    result = bisect("--torch", "2.4..2.10", *command("os.mkdir('once')"))
    assert result.answer == (2, None, None)
    assert "two runs on torch 2.4.0" in result.stderr.splitlines()[-1]


def test_each_release_runs_twice(bisect, tmp_path):
    code = "print(torch.__version__, file=open('runs', 'a')); sys.exit(version[2])"
    assert bisect("--torch", "2.4..2.4", *command(code)).answer == (0, "2.4.0", "2.4.1")
    assert (tmp_path / "runs").read_text().split() == ["2.4.0", "2.4.0", "2.4.1", "2.4.1"]


@pytest.mark.quick
def test_device_cuda_skips_a_torch_that_cannot_use_the_gpus(monkeypatch, tmp_path):
    old = Interpreter("python", "3.8.0", "1.8.1", ["gloo", "nccl"], {"0": "a GPU", "1": "a GPU"}, "", ["torchvision"])
    monkeypatch.setattr("ddprepro.reproduce.bisection.broken_script.inspect_interpreter", lambda *_, **__: old)
    case = find_case(str(write_case(tmp_path / "case")))
    trial = BisectedScript(case, RunOptions(device="cuda")).run("1.8.1", "python", tmp_path / "logs")
    assert trial.behaviour is None and "torch 1.9" in trial.seen


TORCH_WITH_A_FAILING_GPU = """\
import sys, warnings
from unittest.mock import Mock
__version__ = "2.4.0"
version = Mock(cuda="12.1")
distributed = sys.modules["torch.distributed"] = Mock()
ones = Mock(side_effect=RuntimeError({error!r}))
cuda = Mock(device_count=lambda: 1, get_device_capability=lambda index: (12, 0))
cuda.is_available = lambda: warnings.warn({warning!r}) if {warning!r} else True
"""


@pytest.mark.quick
@pytest.mark.parametrize(
    ("warning", "error", "needs_another_torch"),
    [
        ("The NVIDIA driver on your system is too old", "", True),
        ("Found no NVIDIA driver", "", False),
        ("", "no kernel image is available", True),
        ("", "out of memory", False),
    ],
)
def test_a_flag_says_whether_a_gpu_needs_another_torch(warning, error, needs_another_torch, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text(TORCH_WITH_A_FAILING_GPU.format(warning=warning, error=error))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    interpreter = inspect_interpreter(sys.executable, [])
    assert (interpreter.torch, interpreter.gpus) == ("2.4.0", {})
    assert replace(interpreter, gpu_problem="other words").gpu_needs_another_torch == needs_another_torch
    assert not inspect_interpreter(sys.executable, [], hide_gpus=True).gpu_needs_another_torch


@pytest.mark.parametrize(
    ("program", "key_term"),
    [
        (sys.executable, "its own Python"),
        (sys.executable.rpartition("/")[0] + "/pytest", "its own Python"),
        ("nil", "no such"),
    ],
    ids=["python", "pytest", "absent"],
)
def test_a_program_that_would_not_use_the_torch_under_test_is_refused(bisect, program, key_term):
    result = bisect("--torch", "2.4..2.5", "--", program, "--version")
    assert result.answer == (2, None, None)
    assert key_term in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "key_term"),
    [
        *((["ddp_attribute", "--torch", text], "2.4..2.14") for text in ("2.4", "2.4...2.5", "..2.5", "a..b")),
        (["ddp_attribute", "--torch", "2.10..2.9"], "2.9..2.10"),
        (["ddp_attribute", "--torch", "1.2..2.9"], "1.6.0"),
        (["ddp_attribute", "--torch", "2.4..2.99"], "no torch 2.99"),
        (["ddp_attribute", "--torch", "2.5..2.5"], "only release"),
        (["--torch", "2.4..2.5"], "one case"),
        (["--torch", "2.4..2.5", "python", "train.py"], "-- python"),
        (["ddp_attribute", "--torch", "2.4..2.5", "--", "true"], "one case"),
        (["--gpus", "4", "--torch", "2.4..2.5", "--", "true"], "--gpus"),
    ],
)
def test_invalid_arguments(ddprepro, arguments, key_term):
    assert_usage_error(ddprepro("bisect", *arguments), key_term)


def test_ctrl_c_kills_the_command_and_keeps_the_results_so_far(tmp_path):
    code = "if version[2]:\n    os.symlink(str(os.getpid()), 'pid')\n    time.sleep(600)"
    with started([*CLI, "bisect", "--torch", "2.4..2.4", "--json", "-", *command(code)], cwd=tmp_path) as process:
        wait_until((tmp_path / "pid").is_symlink)
        sleeper = psutil.Process(int((tmp_path / "pid").readlink().name))
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["interrupted"], len(report["runs"])) == (130, True, 1)
    assert not is_alive(sleeper)
