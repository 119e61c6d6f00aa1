"""Nothing that a run of compare writes is kept, with an overlay or without one, and `check` never alters a job."""

import json
import os
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from builders import (
    CLI,
    FORKED,
    JOB_PYTHON,
    JOBS,
    can_run,
    command_of,
    is_alive,
    job,
    shell_command,
    started,
    wait_until,
)
from rule_tools import PRELUDE

NO_NAMESPACES = [sys.executable, JOBS / "without_namespaces.py"]
UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_admin"] if os.geteuid() == 0 else []
needs_overlay = pytest.mark.skipif(not can_run("unshare -rm true"), reason="namespaces are not allowed here")
CHANGES = [
    "echo new >> kept",
    "rm kept",
    "mv kept moved",
    "echo new > other; mv other kept",
    "chmod 0 kept",
    "echo new > link",
    "ln kept hard && echo new > hard",
]
CREATES = "mkdir -p runs/draft; echo new > runs/draft/model.pt; mv runs/draft runs/1; echo new > ../outside"


@pytest.fixture
def project(tmp_path):
    """A folder with a file of the user's. Afterwards, everything must be as it was, and no scratch file may be left."""
    folder = tmp_path / "my, odd: project"
    folder.mkdir()
    (tmp_path / "scratch").mkdir()
    (folder / "kept").write_text("old")
    (folder / "link").symlink_to("kept")

    def contents():
        return {path: (path.stat().st_mode, path.is_file() and path.read_text()) for path in tmp_path.rglob("*")}

    before = contents()
    yield folder
    assert contents() == before


def run_compare(prefix, project, *words):
    command = [*prefix, *CLI, "compare", "--json=-", *words]
    env = os.environ | {"TMPDIR": str(project.parent / "scratch")}
    result = subprocess.run(list(map(str, command)), cwd=project, env=env, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


@pytest.mark.quick
@needs_overlay
@pytest.mark.parametrize("prefix", [[], UNPRIVILEGED], ids=["as_is", "user_namespace"])
def test_an_overlay_lets_the_command_change_files_and_keeps_no_change(project, prefix):
    script = f"set -e; {CREATES}; echo new >> kept; grep -q new link; rm kept; test ! -e kept"
    assert "took no step" in run_compare(prefix, project, "sh", "-c", script)["reason"]


@pytest.mark.quick
@pytest.mark.parametrize("change", CHANGES)
def test_without_namespaces_the_run_is_stopped_before_it_changes_a_file(project, change):
    report = run_compare(NO_NAMESPACES, project, "sh", "-c", f"{CREATES}; {change}")
    assert report["result"] == "not_comparable" and str(project / "kept") in report["reason"]


def test_without_namespaces_a_checkpoint_reaches_the_resumed_run_and_is_then_removed(project):
    first = [*FORKED, JOBS / "resumable.py"]
    report = run_compare(NO_NAMESPACES, project, "--resumed", shell_command(*first, "resume"), "--", *first)
    assert (report["result"], report["steps"]) == ("same", 5)


def test_no_run_sees_the_files_of_another_and_trackers_are_off(compare, tmp_path):
    (tmp_path / "wandb.py").write_text("def init(mode):\n    return mode\n")
    source = """\
import os, wandb
assert wandb.init(mode="online") == os.environ["WANDB_MODE"] == "disabled"
open(f"rank{rank}", "x").close()
for inputs in DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data)):
    step(inputs)
"""
    result = compare(*FORKED, job(tmp_path, PRELUDE + source), flags=["--steps=2"], env={"PYTHONPATH": str(tmp_path)})
    assert result.report["result"] == "same"
    assert {path.name for path in tmp_path.iterdir()} == {"job.py", "wandb.py"}


@pytest.mark.quick
@pytest.mark.parametrize("prefix", [[], NO_NAMESPACES], ids=["overlay", "write_guard"])
def test_an_interrupt_leaves_no_process_and_no_file(project, prefix):
    env = os.environ | {"TMPDIR": str(project.parent / "scratch")}
    with started([*prefix, *CLI, "compare", "sh", "-c", f"{CREATES}; sleep 100"], cwd=project, env=env) as process:
        harness = psutil.Process(process.pid)
        wait_until(lambda: any(command_of(child)[:1] == ["sleep"] for child in harness.children(recursive=True)), 30)
        children = harness.children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert not any(map(is_alive, children))


def test_check_loads_no_code_that_alters_a_job(check, tmp_path):
    source = "import sys, torch\nprint([name for name in sys.modules if 'replay' in name and 'ddprepro' in name])"
    assert check(JOB_PYTHON, job(tmp_path, source), env={"DDPREPRO_PLAN": "plan.json"}).stdout == "[]\n"


@pytest.mark.parametrize(
    ("upload", "target"),
    [
        ("import huggingface_hub\nhuggingface_hub.HfApi(f'http://127.0.0.1:{port}').create_repo('me/model')", "Hub"),
        ("import fsspec\ntype('Bucket', (fsspec.AbstractFileSystem,), {'protocol': 'gs'})().open('a', 'wb')", "gs://"),
    ],
    ids=["hub", "fsspec"],
)
def test_a_run_is_stopped_before_it_uploads(compare, tmp_path, upload, target):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"port = {server.getsockname()[1]}\n{upload}"
        reason = compare(sys.executable, job(tmp_path, source), flags=["--timeout=60"]).report["reason"]
        assert "job.py:3" in reason and target in reason
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.quick
def test_without_namespaces_a_file_that_another_program_creates_meanwhile_is_kept(tmp_path):
    script = "rm -f last.pt; mkdir runs; until [ -e runs/other ]; do sleep 0.05; done"
    with started([*NO_NAMESPACES, *CLI, "compare", "sh", "-c", script], cwd=tmp_path) as process:
        wait_until((tmp_path / "runs").exists, 30)
        for name in ("last.pt", "runs/other"):
            (tmp_path / name).write_text("real")
        assert process.wait() == 2
    assert (tmp_path / "last.pt").read_text() == (tmp_path / "runs" / "other").read_text() == "real"
