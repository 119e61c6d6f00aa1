"""Tests that reports stay valid whatever a script prints, and that runs are isolated from their surroundings."""

import json
import re
import xml.etree.ElementTree as ElementTree

import psutil
from builders import CLI, HEALTHY, KEY_ERROR, cases_of, script, started, wait_until, write_case
from markdown_it import MarkdownIt

MARKUP_AND_CONTROL_CODES = "[bold red][rank0] <img src=x> ``` | *a* \\x1b[31m \\x00 \\udc80 ]]>"


def test_reports_handle_markup_invalid_bytes_and_huge_output(tmp_path):
    flood = "import os\nfor _ in range(1024):\n    os.write(1, b'\\xff' * 2**20)\nos.write(2, b'\\xfe\\x07')\n"
    case = write_case(tmp_path / "a <b> c", broken=f"{flood}raise ValueError('{MARKUP_AND_CONTROL_CODES}')")
    reports = {flag: tmp_path / "new folder" / flag for flag in ("json", "junit", "markdown")}
    peak = []
    with started(
        [*CLI, "run", case, "--cold", "--gpus=1", *(f"--{flag}={path}" for flag, path in reports.items())]
    ) as harness:
        watched = psutil.Process(harness.pid)
        wait_until(lambda: peak.append(watched.memory_info().rss) or harness.poll() is not None)
        stdout = harness.stdout.read()
    stored = json.loads(reports["json"].read_text())["cases"][0]
    for log in script(stored, "broken")["logs"]:
        (tmp_path / log).unlink()

    assert harness.returncode == 1
    assert max(peak) < 200e6
    assert "[bold red][rank0] <img src=x>" in stdout
    assert not re.search("[\x00\x1b\x07]", stdout)
    assert script(stored, "broken")["exception"]["type"] == "ValueError"
    test = ElementTree.parse(reports["junit"]).find(".//testcase")
    assert re.fullmatch(r"a <b> c \[torch \S+, cpu/gloo only, 1 ranks\]", test.get("name"))
    assert "<img src=x>" in test.find("failure").text
    page = MarkdownIt("commonmark").enable("table").render(reports["markdown"].read_text())
    assert "&lt;img src=x&gt;" in page
    assert not re.search("<img|<b>|<em>", page)


def test_two_concurrent_runs_leave_no_files_behind(tmp_path):
    writes_files = HEALTHY + "import helper\nopen('model.pt', 'w')\nopen(__file__ + '.log', 'w')"
    case = write_case(tmp_path / "my cases" / "my case", fixed=writes_files, helper="")
    before = sorted(tmp_path.rglob("*"))
    command = [*CLI, "run", case, "--json", "-"]
    with started(command, cwd=tmp_path) as first, started(command, cwd=tmp_path) as second:
        verdicts = [json.loads(run.communicate()[0])["cases"][0]["verdict"] for run in (first, second)]
    assert verdicts == ["reproduced"] * 2
    assert sorted(tmp_path.rglob("*")) == before


def test_inherited_variables_are_cleared_and_a_shadowed_sitecustomize_runs(ddprepro, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("marker = 'no such setting'")
    broken = "import os, sitecustomize\nassert not {'RANK', 'PYTORCH_ALLOC_CONF'} & set(os.environ)\n"
    broken += "{}[sitecustomize.marker]"
    case = write_case(tmp_path / "case", broken=broken)
    inherited = {"RANK": "7", "WORLD_SIZE": "9", "MASTER_PORT": "1", "PET_NNODES": "5", "PYTHONPATH": str(tmp_path)}
    inherited["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    result = ddprepro("run", case, "--cold", "--json", "-", env=inherited)
    assert cases_of(result)["case"]["verdict"] == "reproduced"


def test_strict_fails_a_skip_in_every_report(ddprepro, tmp_path):
    case = write_case(tmp_path / "case", expect=KEY_ERROR + "[requires]\nmodules = ['no_such_module']")
    result = ddprepro("run", case, "--strict", "--json", "-", "--junit", tmp_path / "junit.xml")
    assert result.returncode == 1
    assert "no_such_module" in cases_of(result)["case"]["strict_failure"]
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure") is not None
