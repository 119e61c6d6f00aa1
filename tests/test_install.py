"""Installed outside the checkout, it finds its cases, its probe and its template."""

import json
import os
import subprocess
import sys
import sysconfig
import venv

import pytest
import tomli
from builders import ROOT, assert_usage_error, cases_of, write_case


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.resolve().as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    home = tmp_path / "a new home"
    venv.create(home)
    subprocess.run([*pip, "--python", home / "bin" / "python", "install", "--no-deps", requirement], check=True)
    # The dependencies are borrowed, since torch takes gigabytes.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def installed(*arguments):
        return subprocess.check_output([home / "bin" / "ddprepro", *arguments], cwd=tmp_path, text=True)

    assert "the CPU: run, on torch" in installed("explain", "unused_parameters")
    installed("new", "mine")
    cases = json.loads(installed("run", "unused_parameters", "./mine", "--json", "-"))["cases"]
    assert [case["verdict"] for case in cases] == ["reproduced", "reproduced"]
    assert str(packages / "ddprepro" / "cases") in cases[0]["scripts"][0]["command"]
    if source == "wheel":
        write_case(tmp_path / "regressions" / "passes")
        write_case(tmp_path / "regressions" / "fails", broken="[][0]")
        pytest_there = [home / "bin" / "python", "-m", "pytest", "--ddprepro", "regressions"]
        said = subprocess.run(pytest_there, cwd=tmp_path, capture_output=True, text=True).stdout
        assert "FAILED regressions/fails/case.toml::fails" in said
        assert "1 failed, 1 passed" in said


def test_the_harness_s_dependencies_are_the_suite_s_without_the_scripts_modules():
    whole, harness = (tomli.loads((at / "pyproject.toml").read_text())["project"] for at in (ROOT, ROOT / "harness"))
    assert harness["dependencies"] == whole["dependencies"][: whole["dependencies"].index("attrdict")]
    assert all(harness[key] == whole[key] for key in harness.keys() - {"dependencies"})


@pytest.fixture(scope="module")
def harness_alone(tmp_path_factory):
    home = tmp_path_factory.mktemp("harness")
    venv.create(home)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", home / "bin" / "python"]
    subprocess.run([*pip, "install", "./harness"], cwd=ROOT, check=True)
    return home


def test_the_harness_alone_is_small_and_works_with_another_interpreter_s_torch(harness_alone, tmp_path):
    def installed(*arguments, **options):
        command = [harness_alone / "bin" / "ddprepro", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    assert sum(path.lstat().st_size for path in harness_alone.rglob("*")) < 150e6
    assert not list(harness_alone.glob("lib/*/site-packages/torch*"))
    assert_usage_error(installed("run", "ddp_attribute"), "--python", "--torch")
    assert "Environments built by --torch" in installed("env").stdout
    run = installed("run", "ddp_attribute", "--python", sys.executable, "--json", "-")
    assert cases_of(run)["ddp_attribute"]["verdict"] == "reproduced"
    assert "the CPU: run, on torch" in installed("explain", "ddp_attribute").stdout
    assert installed("diagnose", input="RuntimeError: context has already been set").stdout.startswith("start_method")
    twice = "import multiprocessing as mp; mp.set_start_method('fork'); mp.set_start_method('fork')"
    assert "start_method_twice" in installed("check", "--", sys.executable, "-c", twice).stderr


def test_an_uninstalled_checkout_without_uv_runs_a_notebook(tmp_path):
    home = tmp_path / "bare"
    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    for borrowed in os.scandir(sysconfig.get_path("purelib")):
        if "ddprepro" not in borrowed.name and borrowed.name != "uv":
            (packages / borrowed.name).symlink_to(borrowed.path)
    python = home / "bin" / "python"
    case = write_case(tmp_path / "cell", launcher="notebook")

    def from_checkout(*command, **variables):
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | variables)

    run = [python, "-m", "ddprepro", "run", case]
    assert cases_of(from_checkout(*run, "--json", "-"))["cell"]["verdict"] == "reproduced"
    assert_usage_error(from_checkout(*run, "--torch", "2.11"), "needs uv")
    report = from_checkout("make", "gpu-report", f"PYTHON={python}", f"VENV={tmp_path}/none", CUDA_VISIBLE_DEVICES="")
    assert report.returncode
    assert "has no working GPU" in report.stderr
    assert not (tmp_path / "none").exists()
