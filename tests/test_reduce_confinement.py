"""A trial runs code that nobody wrote. It can do no harm, and the result of a reduction does none either."""

import json
import select
import socket
import subprocess
import sys

import pytest
from builders import CLI, JOBS, can_run, started

NO_NAMESPACES = [sys.executable, JOBS / "without_namespaces.py"]
UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_admin"] if can_run("setpriv --bounding-set=-sys_admin true") else []
needs_namespaces = pytest.mark.skipif(not can_run("unshare -rmn true"), reason="namespaces are not allowed here")
# Without its third line, this job overwrites a file of the user's and deletes a folder, and still has its failure.
CLEANS_UP = """\
import os, shutil
folder = {kept!r}
folder = os.path.join(folder, "temporary")
os.makedirs(folder, exist_ok=True)
with open(os.path.join(folder, "results"), "w") as file:
    file.write("new")
shutil.rmtree(folder)
raise ValueError(os.path.exists(folder))
"""


def reduce(prefix, folder, source, *flags):
    (folder / "project").mkdir(exist_ok=True)
    (folder / "project" / "train.py").write_text(source)
    command = [*prefix, *CLI, "reduce", "--out", folder / "case", "--json=-", *flags, sys.executable, "train.py"]
    return subprocess.run(list(map(str, command)), cwd=folder / "project", capture_output=True, text=True)


@pytest.mark.parametrize(
    "prefix",
    [pytest.param([], marks=needs_namespaces), pytest.param(UNPRIVILEGED, marks=needs_namespaces), NO_NAMESPACES],
    ids=["overlay", "user_namespace", "write_guard"],
)
def test_a_trial_that_deletes_and_writes_outside_its_folder_does_no_harm(tmp_path, prefix):
    kept = tmp_path / "kept"
    kept.mkdir()
    (kept / "results").write_text("old")
    result = reduce(prefix, tmp_path, CLEANS_UP.format(kept=str(kept)))
    assert result.returncode == 0, result.stderr
    assert {path.name: path.read_text() for path in kept.iterdir()} == {"results": "old"}
    rerun = subprocess.run([sys.executable, tmp_path / "case" / "broken.py"], capture_output=True, text=True)
    assert "ValueError: False" in rerun.stderr
    assert (kept / "results").read_text() == "old"


@needs_namespaces
def test_a_trial_reaches_no_server_and_signals_no_other_process(tmp_path):
    """The job's own first run tries neither, because only a trial has the variable."""
    with socket.create_server(("127.0.0.1", 0)) as server, started(["sleep", "600"]) as other:
        can_limit_signals = can_run(
            f"{sys.executable} -c 'import ctypes; assert ctypes.CDLL(None).syscall(444, 0, 0, 1) >= 6'"
        )
        source = f"""\
import os, socket
port, pid = {server.getsockname()[1]}, {other.pid if can_limit_signals else 2**22 + 1}
if "HF_HUB_OFFLINE" in os.environ:
    socket.socket().connect_ex(("127.0.0.1", port))
    os.system(f"kill {{pid}}")
raise ValueError("stop")
"""
        result = reduce([], tmp_path, source)
        assert json.loads(result.stdout)["confirmed"], result.stderr
        assert select.select([server], [], [], 0)[0] == [] and other.poll() is None


def test_without_any_sandbox_the_risk_must_be_accepted(tmp_path):
    prefix = [*NO_NAMESPACES, "--no-seccomp"]
    refused = reduce(prefix, tmp_path, "open('ran', 'w')\n{}[0]")
    assert refused.returncode == 2 and "--allow-unconfined" in refused.stderr
    assert not (tmp_path / "project" / "ran").exists()
    accepted = reduce(prefix, tmp_path, "x = 1\n{}[0]", "--allow-unconfined")
    assert accepted.returncode == 0 and "not confined" in accepted.stderr
