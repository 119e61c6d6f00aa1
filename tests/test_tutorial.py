"""Follows docs/tutorial.md: it saves the script, makes the changes, runs each command, and compares the output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from builders import ROOT

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
FINDS_A_BUG = ("hang.html", "gradient.html")


def assert_shows(output, shown):
    """Assert that the output has each shown line, in order. "..." stands for any text."""
    lines = iter(output.splitlines())
    for expected in filter(lambda line: line.strip(" ."), shown.splitlines()):
        pattern = ".*".join(re.escape(part.strip()) for part in expected.split("..."))
        assert any(re.fullmatch(pattern, line.strip()) for line in lines), f"{expected!r} is not in:\n{output}"


@pytest.mark.timeout(1800)
def test_each_command_does_what_the_tutorial_shows(tmp_path):
    script = tmp_path / "train.py"
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    commands = []
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TUTORIAL):
        if language == "python":
            script.write_text(block)
        elif language == "diff":
            old, new = ("".join(re.findall(rf"(?m)^[{sign}](.*\n)", block)) for sign in "-+")
            assert script.read_text().count(old) == 1
            script.write_text(script.read_text().replace(old, new))
        else:
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
                result = subprocess.run(
                    command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
                )
                assert_shows(result.stdout + result.stderr, shown)
                assert result.returncode == any(name in command for name in FINDS_A_BUG), result.stderr
                commands += re.findall(r"ddprepro ([\w-]+)", command)
    assert set(commands) == {"run", "explain", "diagnose", "check", "compare", "reduce", "run-all"}
    assert {path.name for path in tmp_path.glob("*.html")} == {*FINDS_A_BUG, "cases.html"}
    assert (tmp_path / "regressions" / "validation_hang" / "broken.py").read_text().count("\n") < 35
