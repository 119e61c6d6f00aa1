"""Tests of building environments with real uv and a local index of tiny wheels. They do not run a real torch."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from builders import CLI, KEY_ERROR, RAISES, assert_usage_error, cases_of, started, wait_until, write_case
from local_index import make_index, write_wheel

from ddprepro.errors import UsageError
from ddprepro.process.machine import can_mount_private_shm
from ddprepro.reproduce.interpreters.environment_cache import stored_environments, use_environment
from ddprepro.reproduce.interpreters.installed_pythons import installed_pythons
from ddprepro.reproduce.interpreters.resolver import TorchRelease, preferred_pythons
from ddprepro.reproduce.results.version_changes import CHANGE_HEADINGS


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    return make_index(tmp_path, monkeypatch)


@pytest.fixture
def case(tmp_path):
    return write_case(tmp_path / "case", expect=KEY_ERROR + "[scripts.fixed.requires]\ntorch = '<1'")


def torch_version_for(request, notify=print):
    with use_environment(request, notify) as python:
        return subprocess.check_output([python, "-c", "import torch; print(torch.__version__)"], text=True).strip()


def make_index_unreachable(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")


def test_versions_resolve_and_are_reused(ddprepro):
    notes = []
    assert [torch_version_for(request, notes.append) for request in ("2.4", "2.4.1", "latest")] == [
        "2.4.1",
        "2.4.1",
        "2.5.0",
    ]
    assert sum(note.startswith("Building") for note in notes) == 2
    assert any(note.startswith("Downloading") and "torch 2.4.1" in note for note in notes)
    assert "torch-2.4.1" in ddprepro("env", "--remove", "2.4").stdout
    assert [environment.version for environment in stored_environments()] == ["2.5.0"]


def test_an_unknown_version_is_a_usage_error():
    with pytest.raises(UsageError, match=r"no torch 9\.9"):
        torch_version_for("9.9")


def test_without_a_network_only_built_environments_are_used(monkeypatch):
    torch_version_for("2.4.0")
    with use_environment("2.4.1", print, extras=("easydict",)):
        pass
    make_index_unreachable(monkeypatch)
    assert torch_version_for("2.4") == "2.4.0"
    with pytest.raises(UsageError, match="cannot be reached"):
        torch_version_for("2.5")


def test_torch_1_11_gets_python_3_10_only_as_a_last_resort():
    assert preferred_pythons(TorchRelease("1.11.0", ["3.10", "3.9", "3.8"]))[-1] == "3.10"


def test_a_release_with_no_installed_python_is_a_usage_error(index):
    absent = next(minor for minor in range(15, 7, -1) if f"3.{minor}" not in installed_pythons())
    write_wheel(index, "torch", "2.6.0", tag=f"cp3{absent}-none-any")
    with pytest.raises(UsageError, match=f"needs Python 3.{absent}"):
        torch_version_for("2.6")


@pytest.mark.skipif(not can_mount_private_shm(), reason="needs permission to mount a small file system")
def test_a_full_disk_is_a_usage_error(index, case, tmp_path):
    write_wheel(index, "torch", "2.6.0", "#" * 2**21)
    (tmp_path / "my cache").mkdir()
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=512k tmpfs "$DDPREPRO_CACHE_DIR" && exec "$@"', "sh"]
    result = subprocess.run([*small, *CLI, "run", case, "--torch", "2.6"], capture_output=True, text=True)
    assert_usage_error(result, "disk is full")


def test_a_killed_build_stays_unfinished_and_two_runs_share_the_next_build(case, tmp_path, monkeypatch):
    hold = tmp_path / "hold"
    hold.touch()
    monkeypatch.setenv("HOLD", str(hold))
    command = [*CLI, "run", case, "--torch", "2.5.0", "--cold"]
    with started(command):
        wait_until(lambda: any((tmp_path / "my cache").glob("envs/*/lib/*/site-packages/torch")))
    assert [environment.is_ready for environment in stored_environments()] == [False]
    with started(command) as first:
        assert first.stdout.readline().startswith("Building")
        with started(command) as second:
            assert second.stdout.readline().startswith("Waiting")
            hold.unlink()
            assert "Building" not in second.communicate()[0]
        assert (first.wait(), second.returncode) == (0, 0)


def test_an_environment_in_use_is_not_removed(ddprepro):
    with use_environment("2.5.0", print) as python:
        assert_usage_error(ddprepro("env", "--remove", "all"), "in use")
        assert Path(python).exists()


def test_a_folder_that_ddprepro_did_not_build_is_left_alone(ddprepro, case, tmp_path):
    mine = tmp_path / "my cache" / "envs" / "torch-2.4.0" / "pyvenv.cfg"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert_usage_error(ddprepro("run", case, "--torch", "2.4.0"), str(mine.parent), "DDPREPRO_CACHE_DIR")
    assert ddprepro("matrix", case, "--torch", "2.4.0", "--drop-envs").returncode == 1
    assert_usage_error(ddprepro("env", "--remove", "2.4.0"), "no environment")
    assert ddprepro("env", "--remove", "all").returncode == 0
    assert (list(mine.parent.iterdir()), mine.read_text()) == ([mine], "mine")


def test_an_environment_built_by_an_older_ddprepro_is_reused_and_can_be_removed(ddprepro):
    torch_version_for("2.4.0")
    (environment,) = stored_environments()
    for marker in environment.folder.glob("ddprepro-*"):
        marker.unlink()
    (environment.folder / "ddprepro-ready").touch()
    notes = []
    assert (torch_version_for("2.4.0", notes.append), notes) == ("2.4.0", [])
    assert ddprepro("env", "--remove", "2.4.0").returncode == 0
    assert not environment.folder.exists()


def test_drop_envs_keeps_what_an_earlier_run_built(ddprepro, case):
    torch_version_for("2.4.0")
    ddprepro("matrix", case, "--torch=2.4.0", "--torch=2.5.0", "--drop-envs")
    assert [(environment.version, environment.is_ready) for environment in stored_environments()] == [("2.4.0", True)]


def test_a_matrix_continues_after_a_version_that_cannot_be_built(ddprepro, case, tmp_path):
    command = ["matrix", case, "--torch=2.4", "--torch=9.9", "--torch=latest", "--drop-envs"]
    unsharded = ddprepro(*command, "--json", "-", "--markdown", tmp_path / "matrix.md")
    assert unsharded.returncode == 1
    assert "| case | skipped | not run | skipped |" in (tmp_path / "matrix.md").read_text()
    assert stored_environments() == []
    for index in (1, 2):
        ddprepro(*command, "--shard", f"{index}/2", "--json", tmp_path / f"{index}.json")
    merged = ddprepro("merge", tmp_path / "1.json", tmp_path / "2.json", "--json", "-")
    for result in (unsharded, merged):
        runs = json.loads(result.stdout)["runs"]
        assert [(run["environment"]["torch"], len(run["cases"]), bool(run["error"])) for run in runs] == [
            ("2.4.1", 1, False),
            ("9.9", 0, True),
            ("2.5.0", 1, False),
        ]


@pytest.fixture
def run_affected_command(tmp_path):
    """Write cases whose broken script fails on every torch, and return the command that runs them."""
    ranges = {"a_current": "", "b_old": "<2.5", "c_older": "<2.4.1", "d_old_too": ">=2.0,<2.4.9", "e_ancient": "<2.0"}
    no_fix = "[scripts.fixed.requires]\nmodules = ['absent']\n"
    for name, torch_range in ranges.items():
        write_case(tmp_path / "cases" / name, expect=f"{KEY_ERROR}torch = '{torch_range}'\n{no_fix}")
    write_case(tmp_path / "cases" / "f_gpu", expect=f"{KEY_ERROR}torch = '<2.6'\n[requires]\ngpus = 1\n")
    return ["run-all", "--cases-dir", tmp_path / "cases", "--torch", "affected", "--cold", "--json", "-"]


def torch_by_case(result):
    return {name: case["torch"] for name, case in cases_of(result).items()}


def test_each_case_gets_the_installed_torch_or_the_newest_that_has_its_failure(
    ddprepro, run_affected_command, tmp_path, monkeypatch
):
    unsharded = ddprepro(*run_affected_command, "--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "report.md")
    report = json.loads(unsharded.stdout)
    installed = report["environment"]["torch"]
    expected = {"a_current": installed, "b_old": "2.4.1", "c_older": "2.4.0", "d_old_too": "2.4.1"}
    expected |= {"e_ancient": installed, "f_gpu": installed}
    assert list(torch_by_case(unsharded).items()) == list(expected.items())
    assert [environment.version for environment in stored_environments()] == ["2.4.0", "2.4.1"]
    assert [environment["torch"] for environment in report["environments"]] == [installed, "2.4.1", "2.4.0"]
    assert re.search("e_ancient .*<2.0.*cannot build", unsharded.stderr)
    assert 'name="c_older [torch 2.4.0,' in (tmp_path / "junit.xml").read_text()
    assert "| torch 2.4.0, cpu/gloo only |" in (tmp_path / "report.md").read_text()

    make_index_unreachable(monkeypatch)
    for index in (1, 2):
        (tmp_path / f"{index}.json").write_text(ddprepro(*run_affected_command, "--shard", f"{index}/2").stdout)
    merged = ddprepro("merge", tmp_path / "1.json", tmp_path / "2.json", "--json", "-")
    assert torch_by_case(merged) == expected | {"e_ancient": ""}
    assert cases_of(merged)["e_ancient"]["verdict"] == "error"
    assert "cannot be reached" in cases_of(merged)["e_ancient"]["reason"]


def test_affected_builds_an_environment_if_the_installed_one_lacks_a_module(ddprepro, tmp_path):
    no_fix = "[scripts.fixed.requires]\nmin_ranks = 9\n"
    case = write_case(tmp_path / "case", expect=f"{KEY_ERROR}[requires]\nmodules = ['easydict']\n{no_fix}")
    with use_environment("2.4.0", print) as python:
        command = ["run", case, "--torch", "affected", "--python", python, "--cold", "--json", "-"]
        assert torch_by_case(ddprepro(*command)) == {"case": "2.4.0"}
        shutil.rmtree(next(Path(python).parent.parent.glob("lib/*/site-packages/easydict")))
        assert torch_by_case(ddprepro(*command)) == {"case": "2.5.0"}


def test_with_adds_a_package_in_a_separate_environment(ddprepro, index, tmp_path):
    write_wheel(index, "mine", "1.0")
    write_wheel(index, "mine", "2.0")
    no_fix = "[scripts.fixed.requires]\nmin_ranks = 9\n"
    case = write_case(tmp_path / "needs", expect=f"{KEY_ERROR}[requires]\nmodules = ['mine']\n{no_fix}")

    def outcome(*flags):
        report = json.loads(ddprepro(*flags, case, "--json", "-").stdout)
        return report.get("runs", [report])[0]["cases"][0]["scripts"][0]["outcome"]

    assert outcome("run", "--cold", "--torch", "2.4", "--with", "mine<2") == "failed_as_declared"
    assert outcome("run", "--cold", "--torch", "2.4") == "not_run"
    assert outcome("matrix", "--torch", "2.4.1", "--with", "mine <2") == "failed_as_declared"
    plain, added = stored_environments()
    assert (plain.extras, added.extras) == ([], ["mine<2"])
    assert list(added.folder.glob("lib/*/site-packages/mine-1.0.dist-info"))
    ddprepro("env", "--remove", "latest")
    assert stored_environments() == []


@pytest.mark.parametrize(
    ("flags", "key_term"),
    [
        (["--with", "mine"], "needs --torch"),
        (["--torch", "2.4", "--with", "Torch==2.5"], "cannot install torch"),
        (["--torch", "2.4", "--with", "one two"], "one requirement"),
        (["--torch", "2.4", "--with", "requirements.txt"], "one requirement"),
        (["--torch", "2.4", "--with", "~nobody_at_all/project"], "one requirement"),
        (["--torch", "2.4", "--with", "absent"], "absent"),
    ],
)
def test_a_bad_with_is_refused_before_anything_is_installed(ddprepro, case, flags, key_term):
    result = ddprepro("run", case, *flags)
    assert_usage_error(result, key_term)
    assert "Downloading" not in result.stdout


def test_a_matrix_ends_with_the_observed_changes(ddprepro, tmp_path):
    """Each case.toml declares the same error for every version, so the changes can only come from the runs."""
    script_by_version = "import torch\nif torch.__version__ == '2.4.1':\n    {}\nelse:\n    {}\n".format
    no_fix = KEY_ERROR + "[scripts.fixed.requires]\nmin_ranks = 9\n"
    write_case(tmp_path / "cases" / "turns_silent", broken=script_by_version(RAISES, "pass"), expect=no_fix)
    write_case(tmp_path / "cases" / "same", expect=no_fix)
    write_case(tmp_path / "cases" / "needs_2_5", expect=f"{no_fix}[requires]\ntorch = '>=2.5'")
    flags = ["--cases-dir", tmp_path / "cases", "--json", tmp_path / "m.json", "--markdown", tmp_path / "m.md"]
    result = ddprepro("matrix", "--torch=2.4", "--torch=2.5", *flags)
    ending = result.stdout[result.stdout.index("From torch 2.4.1 to 2.5.0") :].splitlines()
    assert [line.strip().partition(":")[0] for line in ending[1:]] == [
        *(CHANGE_HEADINGS["turned_silent"], "turns_silent"),
        *("Cases that did not run on both versions", "needs_2_5"),
    ]
    (comparison,) = json.loads((tmp_path / "m.json").read_text())["comparisons"]
    assert [(change["case"], change["kind"]) for change in comparison["changes"]] == [("turns_silent", "turned_silent")]
    assert f"{CHANGE_HEADINGS['turned_silent']}:\n\n- turns_silent" in (tmp_path / "m.md").read_text()
    assert ddprepro("merge", tmp_path / "m.json").stdout.endswith("\n".join(ending) + "\n")
