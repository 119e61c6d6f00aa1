"""An output option replaces only an empty file, or an earlier report of its format."""

import json
import os
import shutil
import stat
import subprocess

import pytest
from builders import CLI, ROOT, assert_usage_error

pytestmark = pytest.mark.quick

STORED = ROOT / "tests" / "stored" / "1"
FORMS = ["json", "junit", "markdown"]
# These commands finish without torch, and so they write their report.
WRITERS = [
    "list --json {}",
    "diagnose --json {} diagnose.log",
    "check --json {} -- true",
    *(f"merge {report} --{form} {{}}" for report in ("run.json", "matrix.json") for form in FORMS),
]
# These commands stop before they write a report.
OTHER_COMMANDS = [
    "attach 99999999 --json {}",
    "bisect --torch 2.4..2.5 --json {} -- true",
    *(f"{command} --{form} {{}}" for command in ("run absent", "run-all --tag absent") for form in FORMS),
    *(f"matrix --torch absent --{form} {{}}" for form in FORMS),
]


@pytest.fixture
def run(ddprepro, tmp_path):
    for name in ("diagnose.log", "run.json", "matrix.json"):
        shutil.copyfile(STORED / name, tmp_path / name)
    no_index = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
    return lambda line: ddprepro(*line.split(), cwd=tmp_path, env=no_index)


@pytest.mark.parametrize("line", WRITERS[:6] + OTHER_COMMANDS)
def test_no_option_replaces_a_file_that_is_not_a_report(run, tmp_path, line):
    (tmp_path / "mine").write_text("my work")
    assert_usage_error(run(line.format("mine")), "would overwrite")
    assert (tmp_path / "mine").read_text() == "my work"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", '{"schema": 1, "lr": 0.1}'),
        ("json", '{"schema": 1, "cases": []}\n{"a": "second line"}'),
        ("junit", '<?xml version="1.0"?><testsuites name="pytest tests"/>'),
        ("junit", '{"schema": 1, "cases": []}'),
        ("markdown", "# ddprepro\n\nMy notes on it.\n"),
    ],
)
def test_a_file_that_resembles_a_report_is_kept(run, tmp_path, form, text):
    (tmp_path / "mine").write_text(text)
    assert_usage_error(run(f"merge run.json --{form} mine"), "not an earlier")
    assert (tmp_path / "mine").read_text() == text


@pytest.mark.parametrize(
    "line",
    [
        *(f"merge run.json --{form} run.json" for form in FORMS),
        *(f"merge run.json --json {name}" for name in ("symbolic", "hard", "absent/../run.json")),
        "diagnose run.json --json hard",
        "check --json run.json -- cat run.json",
        "check --json run.json -- true --config=run.json",
        "bisect --torch 2.4..2.5 --json run.json -- cat run.json",
    ],
)
def test_an_input_is_kept_under_any_name(run, tmp_path, line):
    (tmp_path / "symbolic").symlink_to("run.json")
    (tmp_path / "hard").hardlink_to(tmp_path / "run.json")
    assert_usage_error(run(line), "an input")
    assert (tmp_path / "run.json").read_bytes() == (STORED / "run.json").read_bytes()


def test_a_read_only_report_is_kept(run, tmp_path):
    (tmp_path / "run.json").chmod(0o444)
    assert_usage_error(run("list --json run.json"), "read-only")
    assert (tmp_path / "run.json").read_bytes() == (STORED / "run.json").read_bytes()


@pytest.mark.parametrize("line", WRITERS)
def test_an_empty_file_and_then_its_report_are_replaced_and_keep_their_mode(run, tmp_path, line):
    report = tmp_path / "report"
    report.touch()
    for mode in (0o640, 0o664):
        report.chmod(mode)
        os.utime(report, (0, 0))
        result = run(line.format("report"))
        assert result.returncode in (0, 1), result.stderr
        assert report.stat().st_mtime and stat.S_IMODE(report.stat().st_mode) == mode


@pytest.mark.parametrize("name", ["check.json", "diagnose.json", "matrix.json", "run.json"])
def test_a_report_of_the_last_release_is_replaced_through_a_link(run, tmp_path, name):
    shutil.copyfile(STORED / name, tmp_path / "old")
    (tmp_path / "link").symlink_to("old")
    assert run("list --json link").returncode == 0
    assert "entries" in json.loads((tmp_path / "old").read_text())


def test_a_file_that_the_job_writes_under_the_reports_name_is_kept(ddprepro, tmp_path):
    result = ddprepro("check", "--json", "out.json", "--", "sh", "-c", "echo metrics > out.json", cwd=tmp_path)
    (fallback,) = tmp_path.glob("ddprepro-*.json")
    assert (result.returncode, (tmp_path / "out.json").read_text()) == (2, "metrics\n")
    assert fallback.name in result.stderr and json.loads(fallback.read_text())["findings"] == []


def test_dev_stdout_does_not_replace_the_file_that_the_output_is_added_to(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        subprocess.run([*CLI, "list", "--json", "/dev/stdout"], stdout=log, check=True)
    assert (tmp_path / "log").read_text().startswith('earlier\n{\n  "schema"')


def test_a_recording_does_not_go_into_a_folder_in_use(run):
    assert_usage_error(run("check --record absent/.. -- true"), "not empty")
