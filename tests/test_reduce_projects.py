"""`reduce` on the projects in tests/projects, which each have one bug in 300 lines and four files.

The benchmark runs all six to the end. The GAN's error needs torch 2.11, so it is not among these.
"""

import json
import shutil
import sys

import pytest
from builders import ROOT, cases_of

PROJECTS = ROOT / "tests" / "projects"
COMMANDS = json.loads((PROJECTS / "commands.json").read_text())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "essential"), [("spectral_norm", "spectral_norm(nn.Linear("), ("summary_writer", "SummaryWriter(")]
)
def test_a_project_becomes_a_short_case_that_run_accepts(ddprepro, tmp_path, name, essential):
    project = shutil.copytree(PROJECTS / name, tmp_path / "project")
    before, out = contents(project), tmp_path / "case"
    result = ddprepro("reduce", "--out", out, "--json=-", "--", sys.executable, *COMMANDS[name][1:], cwd=project)
    assert result.returncode == 0, result.stderr
    report, source = json.loads(result.stdout), (out / "broken.py").read_text()
    assert report["original_lines"] >= 300 and report["original_files"] == 4
    assert report["lines"] == len(source.splitlines()) < 40
    assert (report["ending"], report["confirmed"], report["fails_on_one_rank"]) == ("finished", True, True)
    assert essential in source and "mp.spawn(" in source
    assert {path.name for path in out.iterdir()} == {"broken.py", "case.toml", "README.md"}
    assert contents(project) == before
    assert cases_of(ddprepro("run", out, "--json=-"))["case"]["verdict"] == "reproduced"
