"""Tests of `pytest --ddprepro`. Each test runs pytest in a subprocess."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from builders import KEY_ERROR, ROOT, write_case

# The script's parent is the case supervisor, whose parent is the warm-start server.
LOGS_ITS_SERVER_PID = """
import psutil
with open({log!r}, "a") as log:
    print(psutil.Process().parent().ppid(), file=log)
{{}}["no such setting"]
"""


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    cases, broken = tmp_path / "regressions", LOGS_ITS_SERVER_PID.format(log=str(tmp_path / "servers"))
    write_case(cases / "passes", broken=broken, top="tags = ['mine']")
    write_case(cases / "deeper" / "passes", broken=broken)
    write_case(cases / "other_error", broken="[][0]")
    write_case(cases / "bad_fix", fixed="pass")
    write_case(cases / "wants_more", expect=KEY_ERROR + "[requires]\nmodules = ['absent']")
    (cases / "known" / "entry").mkdir(parents=True)
    (cases / "known" / "entry" / "case.toml").write_text("title = 'an entry'")
    (tmp_path / "test_own.py").write_text("def test_own():\n    assert 1 + 1 == 2\n")
    return tmp_path


@pytest.mark.parametrize("workers", [0, 2])
def test_cases_pass_fail_and_skip_beside_ordinary_tests(project, workers):
    result = run_pytest(project, "--ddprepro", ".", "-n", workers, "-rs", "--junitxml", "junit.xml")
    assert result.returncode == 1
    assert "2 failed, 3 passed, 1 skipped" in result.stdout
    assert re.search(r"wrong_failure: .*\nbroken +expected: KeyError .*\n +seen: +IndexError", result.stdout)
    assert re.search(r"fix_failed: (.*\n)+ +seen: .*process group", result.stdout)
    assert re.search(r"SKIPPED .*wants_more .*absent", result.stdout)
    assert "runtest" not in result.stdout
    verdicts = ElementTree.parse(project / "junit.xml").findall(".//property[@name='verdict']")
    assert [verdict.get("value") for verdict in verdicts].count("reproduced") == 2
    servers = (project / "servers").read_text().split()
    assert len(servers) == 2
    assert len(set(servers)) <= max(workers, 1)


def test_the_options_reach_the_run(project):
    flags = ["--ddprepro-strict", "--ddprepro-gpus=3", "--ddprepro-log-dir=logs"]
    result = run_pytest(project, "--ddprepro", "regressions/passes", "regressions/wants_more", "-rP", *flags)
    assert "1 failed, 1 passed" in result.stdout
    assert re.search(r"3 ranks .*1 optimizer step", result.stdout)
    assert re.search(r"--strict.*absent", result.stdout)
    assert list(project.glob("logs/*/*/passes/fixed-warm.stdout"))


@pytest.mark.quick
@pytest.mark.parametrize("flags", [["--ddprepro-tag", "mine"], ["-k", "mine"]])
def test_selection_by_tag(project, flags):
    listed = run_pytest(project, "--ddprepro", "regressions", "--collect-only", "-q", *flags).stdout
    assert re.findall(".*::.*", listed) == ["regressions/passes/case.toml::passes"]


@pytest.mark.quick
def test_the_catalog_can_join_a_suite(project):
    listed = run_pytest(project, "--ddprepro-catalog", "test_own.py", "--ddprepro-tag=forum", "--co", "-q").stdout
    assert len(re.findall("case.toml::", listed)) == 5
    assert "::test_own" in listed


@pytest.mark.quick
def test_without_the_flag_it_collects_nothing_and_imports_only_its_options(project):
    code = "import sys\ndef test_own():\n    print('<', *sorted(m for m in sys.modules if 'ddprepro' in m), '>')\n"
    (project / "test_own.py").write_text(code)
    output = run_pytest(project, "-s").stdout
    assert "< ddprepro ddprepro.pytest_plugin >" in output
    assert "collected 1 item\n" in output


@pytest.mark.quick
@pytest.mark.parametrize(("flag", "key_term"), [("gpus=0", "--gpus"), ("torch=new", "--torch"), ("tag=mien", "'mine'")])
def test_a_bad_option_is_a_usage_error(project, flag, key_term):
    result = run_pytest(project, "--ddprepro", f"--ddprepro-{flag}")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert key_term in result.stderr


@pytest.mark.quick
def test_an_option_typed_without_the_flag_is_refused(project):
    assert "needs --ddprepro" in run_pytest(project, "--ddprepro-torch=2.14").stderr
    assert run_pytest(project, "-o", "addopts=--ddprepro-gpus=4").returncode == 0


@pytest.mark.quick
def test_a_case_with_a_mistake_is_an_error_without_a_traceback(project):
    (project / "regressions" / "passes" / "case.toml").unlink()
    (project / "regressions" / "bad_fix" / "case.toml").write_text("title = ")
    output = run_pytest(project, "--ddprepro").stdout
    assert "2 errors" in output
    assert len(re.findall(r"(?m)^ddprepro: .*case\.toml", output)) == 2
    assert "load_case" not in output


def test_the_test_shown_in_the_docs_passes_on_a_fix_and_fails_on_a_bug(tmp_path, monkeypatch):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "pytest.md").read_text())
    (tmp_path / "test_training.py").write_text(code)
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    for name, outcome in (("fixed", "1 passed"), ("broken", "gradients_not_averaged")):
        (tmp_path / "train.py").write_text((ROOT / "cases" / "bypass_wrapper" / f"{name}.py").read_text())
        assert outcome in run_pytest(tmp_path).stdout
