"""Building environments with real uv, from a local index of tiny wheels. No verdict about torch comes from these."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from builders import CLI, KEY_ERROR, RAISES, assert_usage_error, cases_of, started, wait_until, write_case
from local_index import make_index, write_wheel

from ddprepro.errors import UsageError
from ddprepro.process.machine import can_mount_private_shm
from ddprepro.reproduce.interpreters.pythons import installed_pythons
from ddprepro.reproduce.interpreters.recipe import Release, preferred_pythons
from ddprepro.reproduce.interpreters.store import stored_environments, use_environment


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    return make_index(tmp_path, monkeypatch)


@pytest.fixture
def case(tmp_path):
    return write_case(tmp_path / "case", expect=KEY_ERROR + "[scripts.fixed.requires]\ntorch = '<1'")


def version_for(request, notify=print):
    with use_environment(request, notify) as python:
        return subprocess.check_output([python, "-c", "import torch; print(torch.__version__)"], text=True).strip()


def unplug(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")


def test_versions_resolve_and_are_reused(ddprepro):
    notes = []
    assert [version_for(request, notes.append) for request in ("2.4", "2.4.1", "latest")] == ["2.4.1", "2.4.1", "2.5.0"]
    assert sum(note.startswith("Building") for note in notes) == 2
    assert any(note.startswith("Downloading") and "torch 2.4.1" in note for note in notes)
    assert "torch-2.4.1" in ddprepro("env", "--remove", "2.4").stdout
    assert [environment.version for environment in stored_environments()] == ["2.5.0"]


def test_an_unknown_version():
    with pytest.raises(UsageError, match=r"has no torch 9\.9"):
        version_for("9.9")


def test_no_network(monkeypatch):
    version_for("2.4.0")
    with use_environment("2.4.1", print, extras=("easydict",)):
        pass
    unplug(monkeypatch)
    assert version_for("2.4") == "2.4.0"
    with pytest.raises(UsageError, match="cannot be reached"):
        version_for("2.5")


def test_torch_1_11_gets_python_3_10_only_as_a_last_resort():
    assert preferred_pythons(Release("1.11.0", ["3.10", "3.9", "3.8"]))[-1] == "3.10"


def test_no_fitting_python(index):
    absent = next(minor for minor in range(15, 7, -1) if f"3.{minor}" not in installed_pythons())
    write_wheel(index, "torch", "2.6.0", tag=f"cp3{absent}-none-any")
    with pytest.raises(UsageError, match=f"needs Python 3.{absent}. None is installed"):
        version_for("2.6")


@pytest.mark.skipif(not can_mount_private_shm(), reason="needs the right to mount a small file system")
def test_a_full_disk(index, case, tmp_path):
    write_wheel(index, "torch", "2.6.0", "#" * 2**21)
    (tmp_path / "my cache").mkdir()
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=512k tmpfs "$DDPREPRO_CACHE_DIR" && exec "$@"', "sh"]
    result = subprocess.run([*small, *CLI, "run", case, "--torch", "2.6"], capture_output=True, text=True)
    assert_usage_error(result, "the disk is full")


def test_a_killed_build_is_not_taken_for_finished_and_two_runs_share_the_next(case, tmp_path, monkeypatch):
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
            assert second.stdout.readline().startswith("Waiting for another run")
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
    assert_usage_error(ddprepro("run", case, "--torch", "2.4.0"), "left as it is")
    assert ddprepro("matrix", case, "--torch", "2.4.0", "--drop-envs").returncode == 1
    assert_usage_error(ddprepro("env", "--remove", "2.4.0"), "no environment")
    assert ddprepro("env", "--remove", "all").returncode == 0
    assert (list(mine.parent.iterdir()), mine.read_text()) == ([mine], "mine")


def test_an_environment_of_the_last_release_is_reused_and_can_be_removed(ddprepro):
    version_for("2.4.0")
    (environment,) = stored_environments()
    for marker in environment.folder.glob("ddprepro-*"):
        marker.unlink()
    (environment.folder / "ddprepro-ready").touch()
    notes = []
    assert (version_for("2.4.0", notes.append), notes) == ("2.4.0", [])
    assert ddprepro("env", "--remove", "2.4.0").returncode == 0
    assert not environment.folder.exists()


def test_drop_envs_keeps_what_an_earlier_run_built(ddprepro, case):
    version_for("2.4.0")
    ddprepro("matrix", case, "--torch=2.4.0", "--torch=2.5.0", "--drop-envs")
    assert [(one.version, one.is_ready) for one in stored_environments()] == [("2.4.0", True)]


def test_a_matrix_outlives_a_version_that_cannot_be_built(ddprepro, case, tmp_path):
    command = ["matrix", case, "--torch=2.4", "--torch=9.9", "--torch=latest", "--drop-envs"]
    whole = ddprepro(*command, "--json", "-", "--markdown", tmp_path / "matrix.md")
    assert whole.returncode == 1
    assert "| case | skipped | not run | skipped |" in (tmp_path / "matrix.md").read_text()
    assert stored_environments() == []
    for index in (1, 2):
        ddprepro(*command, "--shard", f"{index}/2", "--json", tmp_path / f"{index}.json")
    merged = ddprepro("merge", tmp_path / "1.json", tmp_path / "2.json", "--json", "-")
    for result in (whole, merged):
        runs = json.loads(result.stdout)["runs"]
        assert [(run["environment"]["torch"], len(run["cases"]), bool(run["error"])) for run in runs] == [
            ("2.4.1", 1, False),
            ("9.9", 0, True),
            ("2.5.0", 1, False),
        ]


@pytest.fixture
def dated(tmp_path):
    """Cases whose broken script fails everywhere, so that only the choice of torch is tested."""
    ranges = {"a_current": "", "b_old": "<2.5", "c_older": "<2.4.1", "d_old_too": ">=2.0,<2.4.9", "e_ancient": "<2.0"}
    no_fix = "[scripts.fixed.requires]\nmodules = ['absent']\n"
    for name, torches in ranges.items():
        write_case(tmp_path / "dated" / name, expect=f"{KEY_ERROR}torch = '{torches}'\n{no_fix}")
    write_case(tmp_path / "dated" / "f_gpu", expect=f"{KEY_ERROR}torch = '<2.6'\n[requires]\ngpus = 1\n")
    return ["run-all", "--cases-dir", tmp_path / "dated", "--torch", "affected", "--cold", "--json", "-"]


def torches(result):
    return {name: case["torch"] for name, case in cases_of(result).items()}


def test_each_case_gets_the_installed_torch_or_the_newest_that_has_its_failure(ddprepro, dated, tmp_path, monkeypatch):
    whole = ddprepro(*dated, "--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "report.md")
    report = json.loads(whole.stdout)
    installed = report["environment"]["torch"]
    expected = {"a_current": installed, "b_old": "2.4.1", "c_older": "2.4.0", "d_old_too": "2.4.1"}
    expected |= {"e_ancient": installed, "f_gpu": installed}
    assert list(torches(whole).items()) == list(expected.items())
    assert [environment.version for environment in stored_environments()] == ["2.4.0", "2.4.1"]
    assert [environment["torch"] for environment in report["environments"]] == [installed, "2.4.1", "2.4.0"]
    assert "e_ancient fails on torch <2.0, and --torch can build no such environment" in whole.stderr
    assert 'name="c_older [torch 2.4.0,' in (tmp_path / "junit.xml").read_text()
    assert "| torch 2.4.0, cpu/gloo only |" in (tmp_path / "report.md").read_text()

    unplug(monkeypatch)
    for index in (1, 2):
        (tmp_path / f"{index}.json").write_text(ddprepro(*dated, "--shard", f"{index}/2").stdout)
    merged = ddprepro("merge", tmp_path / "1.json", tmp_path / "2.json", "--json", "-")
    assert torches(merged) == expected | {"e_ancient": ""}
    assert cases_of(merged)["e_ancient"]["verdict"] == "error"
    assert "cannot be reached" in cases_of(merged)["e_ancient"]["reason"]


def test_an_installed_torch_that_lacks_a_module_is_passed_over_for_one_that_has_it(ddprepro, tmp_path):
    no_fix = "[scripts.fixed.requires]\nmin_ranks = 9\n"
    case = write_case(tmp_path / "case", expect=f"{KEY_ERROR}[requires]\nmodules = ['easydict']\n{no_fix}")
    with use_environment("2.4.0", print) as python:
        command = ["run", case, "--torch", "affected", "--python", python, "--cold", "--json", "-"]
        assert torches(ddprepro(*command)) == {"case": "2.4.0"}
        shutil.rmtree(next(Path(python).parent.parent.glob("lib/*/site-packages/easydict")))
        assert torches(ddprepro(*command)) == {"case": "2.5.0"}


def test_with_adds_a_package_in_an_environment_of_its_own(ddprepro, index, tmp_path):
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
    ("flags", "said"),
    [
        (["--with", "mine"], "needs --torch"),
        (["--torch", "2.4", "--with", "Torch==2.5"], "--torch chooses"),
        (["--torch", "2.4", "--with", "one two"], "one requirement"),
        (["--torch", "2.4", "--with", "requirements.txt"], "one requirement"),
        (["--torch", "2.4", "--with", "~nobody_at_all/project"], "one requirement"),
        (["--torch", "2.4", "--with", "absent"], "absent"),
    ],
)
def test_a_bad_with_is_refused_before_anything_is_installed(ddprepro, case, flags, said):
    result = ddprepro("run", case, *flags)
    assert_usage_error(result, said)
    assert "Downloading" not in result.stdout


def test_a_matrix_ends_with_what_changes_by_what_was_seen(ddprepro, tmp_path):
    """Each record declares the same error for every version."""
    on = "import torch\nif torch.__version__ == '2.4.1':\n    {}\nelse:\n    {}\n".format
    no_fix = KEY_ERROR + "[scripts.fixed.requires]\nmin_ranks = 9\n"
    write_case(tmp_path / "cases" / "quiet", broken=on(RAISES, "pass"), expect=no_fix)
    write_case(tmp_path / "cases" / "same", expect=no_fix)
    write_case(tmp_path / "cases" / "young", expect=f"{no_fix}[requires]\ntorch = '>=2.5'")
    flags = ["--cases-dir", tmp_path / "cases", "--json", tmp_path / "m.json", "--markdown", tmp_path / "m.md"]
    result = ddprepro("matrix", "--torch=2.4", "--torch=2.5", *flags)
    ending = result.stdout[result.stdout.index("From torch 2.4.1 to 2.5.0") :].splitlines()
    assert [line.strip().partition(":")[0] for line in ending[1:]] == [
        *("Errors that turn silent", "quiet"),
        *("Not run on both, and so not compared", "young"),
    ]
    (comparison,) = json.loads((tmp_path / "m.json").read_text())["comparisons"]
    assert [(change["case"], change["kind"]) for change in comparison["changes"]] == [("quiet", "turned_silent")]
    assert "Errors that turn silent:\n\n- quiet" in (tmp_path / "m.md").read_text()
    assert ddprepro("merge", tmp_path / "m.json").stdout.endswith("\n".join(ending) + "\n")
