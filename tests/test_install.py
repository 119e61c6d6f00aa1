"""Tests that ddprepro finds its cases, its probe and its template when it is installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pip
import pytest
import tomli
from builders import ROOT, assert_usage_error, cases_of, write_case
from local_index import imitated_indexes, write_wheel

from ddprepro.catalog.selection import named_cases
from ddprepro.reproduce.results.stored_runs import HardwareSetup, describe_stored_runs


def stored_cpu_results(case_id):
    """Return the text that `explain` shows for a case only if the installation includes measured.json."""
    (case,) = named_cases([case_id])
    return describe_stored_runs(case, HardwareSetup.CPU)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works_outside_the_checkout(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.resolve().as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    venv_dir = tmp_path / "a path with spaces"
    venv.create(venv_dir)
    subprocess.run([*pip, "--python", venv_dir / "bin" / "python", "install", "--no-deps", requirement], check=True)
    # Reuse this environment's dependencies, because installing torch takes gigabytes.
    (packages,) = venv_dir.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run_installed(*arguments):
        return subprocess.check_output([venv_dir / "bin" / "ddprepro", *arguments], cwd=tmp_path, text=True)

    assert stored_cpu_results("unused_parameters") in run_installed("explain", "unused_parameters")
    run_installed("new", "mine")
    cases = json.loads(run_installed("run", "unused_parameters", "./mine", "--json", "-"))["cases"]
    assert [case["verdict"] for case in cases] == ["reproduced", "reproduced"]
    assert str(packages / "ddprepro" / "cases") in cases[0]["scripts"][0]["command"]
    if source == "wheel":
        write_case(tmp_path / "regressions" / "passes")
        write_case(tmp_path / "regressions" / "fails", broken="[][0]")
        pytest_command = [venv_dir / "bin" / "python", "-m", "pytest", "--ddprepro", "regressions"]
        output = subprocess.run(pytest_command, cwd=tmp_path, capture_output=True, text=True).stdout
        assert "FAILED regressions/fails/case.toml::fails" in output
        assert "1 failed, 1 passed" in output


def test_the_harness_package_has_the_same_dependencies_except_those_of_the_case_scripts():
    full = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    harness = tomli.loads((ROOT / "harness" / "pyproject.toml").read_text())["project"]
    assert harness["dependencies"] == full["dependencies"][: full["dependencies"].index("attrdict")]
    assert all(harness[key] == full[key] for key in harness.keys() - {"dependencies"})


@pytest.fixture(scope="module")
def harness_venv(tmp_path_factory):
    """A virtual environment with only the `harness` package, which does not depend on torch."""
    venv_dir = tmp_path_factory.mktemp("harness")
    venv.create(venv_dir)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", venv_dir / "bin" / "python"]
    subprocess.run([*pip, "install", "./harness"], cwd=ROOT, check=True)
    return venv_dir


def test_the_harness_package_is_small_and_uses_torch_from_another_interpreter(harness_venv, tmp_path):
    def run_installed(*arguments, **options):
        command = [harness_venv / "bin" / "ddprepro", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    assert sum(path.lstat().st_size for path in harness_venv.rglob("*")) < 150e6
    assert not list(harness_venv.glob("lib/*/site-packages/torch*"))
    assert_usage_error(run_installed("run", "ddp_attribute"), "--python", "--torch")
    assert "--torch" in run_installed("env").stdout
    run = run_installed("run", "ddp_attribute", "--python", sys.executable, "--json", "-")
    assert cases_of(run)["ddp_attribute"]["verdict"] == "reproduced"
    assert stored_cpu_results("ddp_attribute") in run_installed("explain", "ddp_attribute").stdout
    diagnosis = run_installed("diagnose", "--json", "-", input="RuntimeError: context has already been set")
    assert json.loads(diagnosis.stdout)["matches"][0]["case"] == "start_method_twice"
    script = "import multiprocessing as mp; mp.set_start_method('fork'); mp.set_start_method('fork')"
    assert "start_method_twice" in run_installed("check", "--html=-", "--", sys.executable, "-c", script).stdout


@pytest.mark.parametrize(
    ("has_pytorch_index", "variables", "installed"),
    [
        (True, {}, ["2.5.0+cpu"]),
        (False, {}, []),
        (True, {"PIP_INDEX_URL": "http://127.0.0.1:1/simple"}, []),
        (True, {"UV_DEFAULT_INDEX": "http://127.0.0.1:1/simple"}, []),
    ],
)
def test_make_takes_the_cpu_build_unless_its_index_fails_or_the_user_chose_another(
    harness_venv, tmp_path, has_pytorch_index, variables, installed
):
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this machine has a GPU driver, so uv would choose a CUDA build")
    cpu = tmp_path / "indexes" / "whl" / "cpu"
    cpu.mkdir(parents=True)
    for name in ("torch", "torchvision") if has_pytorch_index else ():
        write_wheel(cpu, name, "2.5.0+cpu")
    (tmp_path / "pip").symlink_to(pip.__path__[0])
    (packages,) = harness_venv.glob("lib/*/site-packages")
    with imitated_indexes(tmp_path / "indexes") as proxy_variables:
        variables = variables | proxy_variables | {"PYTHONPATH": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
        variables |= {"UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
        subprocess.run(
            [harness_venv / "bin" / "python", "-m", "tools.install_torch"], cwd=ROOT, env=variables, check=True
        )
    versions = [path.stem.partition("-")[2] for path in packages.glob("torch-*.dist-info")]
    for path in packages.glob("torch*"):
        shutil.rmtree(path)
    assert versions == installed


def test_an_uninstalled_checkout_without_uv_runs_a_notebook(tmp_path):
    venv_dir = tmp_path / "bare"
    venv.create(venv_dir)
    (packages,) = venv_dir.glob("lib/*/site-packages")
    for package in os.scandir(sysconfig.get_path("purelib")):
        if "ddprepro" not in package.name and package.name != "uv":
            (packages / package.name).symlink_to(package.path)
    python = venv_dir / "bin" / "python"
    case = write_case(tmp_path / "cell", launcher="notebook")

    def from_checkout(*command, **variables):
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | variables)

    run = [python, "-m", "ddprepro", "run", case]
    assert cases_of(from_checkout(*run, "--json", "-"))["cell"]["verdict"] == "reproduced"
    assert_usage_error(from_checkout(*run, "--torch", "2.11"), "uv")
    report = from_checkout("make", "gpu-report", f"PYTHON={python}", f"VENV={tmp_path}/none", CUDA_VISIBLE_DEVICES="")
    assert report.returncode
    assert "no working GPU" in report.stderr
    assert not (tmp_path / "none").exists()
