import json
import os
import subprocess
import sys

import pytest
from builders import PY_SPY, can_run

pytest.register_assert_rewrite("rule_tools")


def pytest_collection_modifyitems(items):
    # The rules' files are many and short, so at the end they keep every worker busy.
    items.sort(key=lambda item: item.path.parent.name == "rules")
    for item in items:
        if item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.timeout(60))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDPREPRO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_imports():
    """Importing torch is most of the suite's time, and a third of that is the garbage collector's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDPREPRO_QUICK_IMPORTS", "torch torch._dynamo")
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_each_rank():
    """As torchrun sets it. With more threads than cores, OpenMP spends most of its time spinning."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def ptrace():
    if not can_run(f"{sys.executable} -c 'import time; time.sleep(1.5)' & sleep 0.5; {PY_SPY} dump --pid $!"):
        pytest.skip("needs ptrace permission")


@pytest.fixture(scope="session")
def ddprepro():
    def run(*args, input=None, cwd=None, env=None):
        return subprocess.run(
            [sys.executable, "-m", "ddprepro", *map(str, args)],
            input=input or "",
            cwd=cwd,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            errors="replace",
        )

    return run


@pytest.fixture
def check(ddprepro, tmp_path):
    def run(*command, flags=(), **options):
        report = tmp_path / "check.json"
        result = ddprepro("check", "--json", report, *flags, "--", *command, cwd=tmp_path, **options)
        result.report = json.loads(report.read_text())
        result.cases = [finding["case"] for finding in result.report["findings"]]
        assert result.returncode == int(bool(result.cases)), result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def catalog_run(ddprepro, tmp_path_factory):
    """The JSON report of one real run of the whole catalog, with every script's logs kept."""
    result = ddprepro("run-all", "--json", "-", "--log-dir", tmp_path_factory.mktemp("logs"))
    assert result.returncode in (0, 1), result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def compare(ddprepro, tmp_path):
    def run(*command, flags=(), **options):
        result = ddprepro("compare", "--json=-", *flags, "--", *command, cwd=tmp_path, **options)
        assert result.stdout, result.stderr
        result.report = json.loads(result.stdout)
        result.difference = result.report["first_difference"]
        result.rules = [finding["rule"] for finding in result.report["findings"]]
        result.advice = {finding["rule"]: finding for finding in result.report["advice"]}
        assert result.returncode == ["same", "different", "not_comparable"].index(result.report["result"])
        return result

    return run
