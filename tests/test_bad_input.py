"""An error of the operating system, or a file that is too large, gives one line and exit status 2."""

import os
import resource
import shutil
import subprocess
import sys

import pytest
from builders import CLI, ROOT, assert_usage_error, run_as_a_user, write_case

pytestmark = pytest.mark.quick

STORED = ROOT / "tests" / "stored" / "1"
COMMANDS_WITH_A_PATH = [
    *("diagnose {}", "merge {}", "explain {}", "new {}", "run {}", "list --cases-dir {}", "list --json {}"),
    *("check --from {}", "check --record {} -- true", "check --json {} -- true"),
]


@pytest.mark.parametrize("line", COMMANDS_WITH_A_PATH)
@pytest.mark.parametrize("path", ["locked/x", "loop/x", "x" * 300], ids=["no access", "loop", "too long"])
def test_a_path_that_cannot_be_used(tmp_path, line, path):
    (tmp_path / "locked").mkdir(0)
    (tmp_path / "loop").symlink_to("loop")
    assert_usage_error(run_as_a_user(*line.format(path).split(), cwd=tmp_path))


def test_the_home_of_an_unknown_user(ddprepro):
    assert_usage_error(ddprepro("explain", "~nobody_at_all/case"), "nobody_at_all")


@pytest.mark.parametrize("line", ["list --json x", "list --cases-dir x", "check --record x -- true", "run ."])
def test_a_deleted_working_folder(tmp_path, line):
    (tmp_path / "gone").mkdir()
    command = ["sh", "-c", 'cd gone && rmdir ../gone && exec "$@"', "sh", *CLI, *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert_usage_error(result, "deleted")


@pytest.mark.parametrize(
    "line",
    [
        *("--help", "--version", "list", "list --json -", "explain ddp_attribute", "diagnose diagnose.log"),
        *("merge run.json", "merge run.json --junit -", "check --json - -- true"),
    ],
)
def test_a_full_disk_on_standard_output(line):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*CLI, *line.split()], cwd=STORED, stdout=full, stderr=subprocess.PIPE, text=True)
    errors = [error for error in result.stderr.splitlines() if "No space left" in error]
    assert (result.returncode, errors) == (2, result.stderr.splitlines()[-1:])


@pytest.mark.parametrize(
    ("line", "large", "key_term"),
    [
        ("merge r.json", "r.json", "128 MB"),
        ("merge /dev/zero", "r.json", "128 MB"),
        ("list --json r.json", "r.json", "not an earlier"),
        ("run ./case", "case/case.toml", "16 MB"),
        ("explain ./case", "case/README.md", "16 MB"),
        ("explain ./case", "case/broken.py", "16 MB"),
        ("check --from recording", "recording/recording.json", "64 MB"),
        ("check --from recording", "recording/events.jsonl", "64 MB"),
    ],
)
def test_a_file_of_3_gb_is_not_read(tmp_path, line, large, key_term):
    (write_case(tmp_path / "case") / "README.md").touch()
    shutil.copytree(STORED / "recordings" / "hang", tmp_path / "recording")
    shutil.copyfile(STORED / "run.json", tmp_path / "r.json")
    os.truncate(tmp_path / large, 3 * 10**9)  # sparse, so it takes no space
    result = subprocess.run(
        [*CLI, *line.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    )
    assert_usage_error(result, key_term)


def test_an_internal_error_does_not_exit_with_the_status_of_a_finding():
    code = "from ddprepro import api, cli; api.check = None; cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "check", "--", "true"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "TypeError" in result.stderr and "internal error" in result.stderr.splitlines()[-1]


def test_the_pytest_plugin_names_a_path_that_cannot_be_used(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    command = [sys.executable, "-m", "pytest", "--ddprepro", "--ddprepro-log-dir=loop/x"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "symbolic links" in result.stderr
