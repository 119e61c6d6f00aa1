"""bisect, with real uv and a local index of tiny wheels. No verdict about torch comes from these."""

import json
import math
import signal
import subprocess
import sys

import psutil
import pytest
from builders import CLI, KEY_ERROR, RAISES, assert_usage_error, is_alive, started, wait_until, write_case
from hypothesis import given, settings
from hypothesis import strategies as st
from local_index import STAND_IN, make_index, write_wheel

from ddprepro.catalog.selection import find_case
from ddprepro.errors import UsageError
from ddprepro.reproduce.bisection.script import BrokenScript
from ddprepro.reproduce.bisection.search import search
from ddprepro.reproduce.interpreters.extras import parse_extras
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.interpreters.releases import Span, releases_in
from ddprepro.reproduce.interpreters.store import stored_environments, use_environment
from ddprepro.reproduce.options import RunOptions

RELEASES = ["2.4.0", "2.4.1", "2.5.0", "2.6.0", "2.9.0", "2.10.0"]
VERSION = "import os, sys, time, torch\nversion = tuple(map(int, torch.__version__.split('.')))\n"

OWN_BACKEND = "[build-system]\nrequires = []\nbuild-backend = 'own'\nbackend-path = ['.']\n"
BACKEND = """\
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
        write_wheel(index, "torch", version, STAND_IN.format(version=version))
    return index


@pytest.fixture
def bisect(ddprepro, tmp_path):
    def run(*words):
        result = ddprepro("bisect", "--json", "-", *words, cwd=tmp_path)
        result.report = json.loads(result.stdout)
        result.answer = result.returncode, result.report["before"], result.report["after"]
        return result

    return run


def command(code):
    return "--", "python", "-c", VERSION + code


@pytest.mark.quick
@settings(derandomize=True, deadline=None)
@given(st.data(), st.integers(2, 60))
def test_the_search_finds_neighbours_in_a_logarithmic_number_of_trials(data, count):
    change = data.draw(st.integers(1, count - 1))
    unbuildable = data.draw(st.sets(st.integers(0, count - 1)))
    usable = [release for release in range(count) if release not in unbuildable]
    tried = []

    def behaviour_on(release, _):
        tried.append(release)
        return None if release in unbuildable else release < change

    if len(usable) > 1:
        older, newer = [one for one in usable if one < change], [one for one in usable if one >= change]
        assert search(list(range(count)), behaviour_on) == ((older[-1], newer[0]) if older and newer else None)
        assert len(set(tried)) == len(tried)
        assert len(set(tried) - unbuildable) <= 2 + math.ceil(math.log2(count - 1))


def test_a_range_takes_in_the_whole_series_at_each_end(index):
    write_wheel(index, "torch", "2.5.1", tag="cp38-none-any")
    write_wheel(index, "torch", "2.6.0rc1")
    assert releases_in(Span.parse("2.4..2.5")) == ["2.4.0", "2.4.1", "2.5.0", "2.5.1"]
    assert releases_in(Span.parse("v2.5.1..latest")) == ["2.5.1", "2.6.0", "2.9.0", "2.10.0"]


def test_a_case_changes_where_it_is_seen_to_and_not_where_its_record_says(bisect, tmp_path):
    reworded = "{}['no such setting' + torch.__version__]"
    broken = f"{VERSION}if version < (2, 6):\n    {reworded}\n"
    case = write_case(tmp_path / "case", broken=broken, expect=f"{KEY_ERROR}torch = '<2.4.1'")
    result = bisect(case, "--torch", "2.4..2.10")
    assert result.answer == (0, "2.5.0", "2.6.0")
    assert result.report["schema"] == 1
    assert [run["torch"] for run in result.report["runs"]] == ["2.4.0", "2.10.0", "2.6.0", "2.5.0"]
    assert "The behaviour changes in torch 2.6.0" in result.stderr


def test_a_second_change_is_pointed_out_and_a_release_too_old_for_the_script_is_not_built(bisect, tmp_path):
    broken = f"{VERSION}if version < (2, 5):\n    {RAISES}\nassert version > (2, 9, 0)"
    case = write_case(tmp_path / "case", broken=broken, expect=f"{KEY_ERROR}[requires]\ntorch = '>2.4.0'")
    result = bisect(case, "--torch", "2.4..latest")
    assert result.answer == (0, "2.4.1", "2.5.0")
    assert "bisect 2.5.0..2.10.0" in result.stderr
    assert stored_environments("2.4.0") == []


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), signal.SIGABRT if version[2] else signal.SIGSEGV)",
        "threading.Thread(target=lambda: [][0] if version[2] else {}[0]).start()",
    ],
    ids=["signal", "thread"],
)
def test_bisect_and_matrix_tell_the_same_errors_apart(bisect, ddprepro, tmp_path, ending):
    case = write_case(tmp_path / "case", broken=f"{VERSION}import signal, threading\n{ending}")
    assert bisect(case, "--torch", "2.4..2.4").answer == (0, "2.4.0", "2.4.1")
    matrix = ddprepro("matrix", case, "--torch=2.4.0", "--torch=2.4.1", "--json", "-")
    (comparison,) = json.loads(matrix.stdout)["comparisons"]
    assert [change["kind"] for change in comparison["changes"]] == ["other"]


def test_a_package_that_never_compiles_ends_the_search_early(bisect, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"{OWN_BACKEND}[project]\nname = 'mine'\nversion = '1'")
    (tmp_path / "own.py").write_text("def build_editable(*_, **__):\n    exit('no compiler here')")
    result = bisect("--torch", "2.4..2.10", "--with", ".", *command(""))
    assert result.answer == (2, None, None)
    assert result.stderr.count("Building ") == 3
    assert "on 3 releases up to 2.5.0, the packages of --with could not be installed" in result.report["error"]
    assert "no compiler here" in result.report["error"]


def test_a_release_on_which_nothing_ran_has_no_logs(bisect, tmp_path):
    case = write_case(tmp_path / "case", expect=f"{KEY_ERROR}[requires]\npython = '<3'")
    result = bisect(case, "--torch", "2.4..2.4", "--log-dir", "logs")
    assert [run["logs"] for run in result.report["runs"]] == [[], []]


def test_a_command_runs_here_with_its_packages_and_one_environment_at_a_time(bisect, index, tmp_path):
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


def test_what_cannot_be_built_or_tested_is_passed_over_and_named(bisect, index):
    for version in ("2.6.0", "2.10.0"):
        write_wheel(index, "torch", version, "import absent_library")
    result = bisect("--torch", "2.4.1..2.10", *command("sys.exit(125 if version == (2, 5, 0) else version < (2, 6))"))
    assert result.answer == (0, "2.4.1", "2.9.0")
    assert result.report["passed_over_between"] == ["2.5.0", "2.6.0"]
    assert "after torch 2.4.1, and by 2.9.0" in result.stderr
    assert "absent_library" in result.stderr


def test_a_command_that_hangs_fails(bisect):
    result = bisect("--torch", "2.4..2.4", "--timeout", "5", *command("time.sleep(600 * version[2])"))
    assert result.answer == (0, "2.4.0", "2.4.1")
    assert result.report["runs"][1]["seen"] == "timed out after 5 s"


def test_ends_that_behave_alike(bisect):
    result = bisect("--torch", "2.4..2.10", *command("import forgotten"))
    assert result.answer == (1, None, None)
    assert "2.4.0 and 2.10.0 behave alike" in result.stderr
    assert "No module named 'forgotten'" in result.stderr


def test_a_wrapper_that_leads_to_another_python_is_pointed_out(bisect):
    for python, is_said in ((sys.executable, True), ("python", False)):
        result = bisect("--torch", "2.4..2.4", "--", "env", python, "-c", "pass")
        assert ("without ever starting this release's Python" in result.stderr) == is_said


def test_with_a_folder_follows_its_code(bisect, tmp_path):
    (tmp_path / "pyproject.toml").write_text(OWN_BACKEND)
    (tmp_path / "own.py").write_text(BACKEND)
    (tmp_path / "src").mkdir()
    for works_on, answer in (("(2, 4, 0)", (0, "2.4.0", "2.4.1")), ("None", (1, None, None))):
        (tmp_path / "src" / "mine.py").write_text(f"works_on = {works_on}")
        code = "import mine; sys.exit(version != mine.works_on)"
        assert bisect("--torch", "2.4..2.4", "--with", ".[dev]", *command(code)).answer == answer


def test_with_a_folder_follows_its_dependencies(index, tmp_path):
    (tmp_path / "pyproject.toml").write_text(OWN_BACKEND)
    (tmp_path / "own.py").write_text(BACKEND)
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
    assert "two runs on torch 2.4.0 behaved differently" in result.stderr.splitlines()[-1]


def test_each_release_runs_twice(bisect, tmp_path):
    code = "print(torch.__version__, file=open('runs', 'a')); sys.exit(version[2])"
    assert bisect("--torch", "2.4..2.4", *command(code)).answer == (0, "2.4.0", "2.4.1")
    assert (tmp_path / "runs").read_text().split() == ["2.4.0", "2.4.0", "2.4.1", "2.4.1"]


@pytest.mark.quick
def test_under_device_cuda_a_torch_that_cannot_use_the_gpus_is_passed_over(monkeypatch, tmp_path):
    old = Interpreter("python", "3.8.0", "1.8.1", ["gloo", "nccl"], {"0": "a GPU", "1": "a GPU"}, "", ["torchvision"])
    monkeypatch.setattr("ddprepro.reproduce.bisection.script.inspect_interpreter", lambda *_, **__: old)
    case = find_case(str(write_case(tmp_path / "case")))
    trial = BrokenScript(case, RunOptions(device="cuda")).run("1.8.1", "python", tmp_path / "logs")
    assert trial.behaviour is None and "before torch 1.9" in trial.seen


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (sys.executable, "its own Python"),
        (sys.executable.rpartition("/")[0] + "/pytest", "its own Python"),
        ("nil", "no such"),
    ],
    ids=["python", "pytest", "absent"],
)
def test_a_program_that_would_not_use_the_torch_under_test_is_refused(bisect, program, said):
    result = bisect("--torch", "2.4..2.5", "--", program, "--version")
    assert result.answer == (2, None, None)
    assert said in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        *((["ddp_attribute", "--torch", text], "a range such as") for text in ("2.4", "2.4...2.5", "..2.5", "a..b")),
        (["ddp_attribute", "--torch", "2.10..2.9"], "write 2.9..2.10"),
        (["ddp_attribute", "--torch", "1.2..2.9"], "reaches back to"),
        (["ddp_attribute", "--torch", "2.4..2.99"], "has no torch 2.99"),
        (["ddp_attribute", "--torch", "2.5..2.5"], "the only release"),
        (["--torch", "2.4..2.5"], "give one case, or a command"),
        (["--torch", "2.4..2.5", "python", "train.py"], "two dashes"),
        (["ddp_attribute", "--torch", "2.4..2.5", "--", "true"], "give one case, or a command"),
        (["--gpus", "4", "--torch", "2.4..2.5", "--", "true"], "are for a case"),
    ],
)
def test_bad_requests(ddprepro, words, said):
    assert_usage_error(ddprepro("bisect", *words), said)


def test_ctrl_c_ends_the_command_and_keeps_the_trials_so_far(tmp_path):
    code = "if version[2]:\n    os.symlink(str(os.getpid()), 'pid')\n    time.sleep(600)"
    with started([*CLI, "bisect", "--torch", "2.4..2.4", "--json", "-", *command(code)], cwd=tmp_path) as process:
        wait_until((tmp_path / "pid").is_symlink)
        sleeper = psutil.Process(int((tmp_path / "pid").readlink().name))
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["interrupted"], len(report["runs"])) == (130, True, 1)
    assert not is_alive(sleeper)
