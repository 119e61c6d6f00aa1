"""`attach` on a process that is always seen in one line, as a host that waits for its GPU is.

There is no GPU here. Each job maps a file with the name of NVIDIA's device, and `item()` spins as a wait for CUDA does.
"""

import json
import sys
import textwrap

import pytest
from builders import FORKED, JOIN_ON_STAND_IN, job, needs_ptrace, running
from rule_tools import needs_stand_in

from ddprepro import api
from ddprepro.check.record import attach

pytestmark = needs_ptrace
LOOKS_LIKE_CUDA = """\
import functools, hashlib, mmap, os, time, types
os.makedirs("dev", exist_ok=True)
with open("dev/nvidia0", "a+b") as file:
    file.truncate(1)
    mapped = mmap.mmap(file.fileno(), 1)
def result_after(rounds):
    return types.SimpleNamespace(item=functools.partial(hashlib.pbkdf2_hmac, "sha1", b"", b"", rounds))
busy, stuck = result_after(10**6), result_after(2**31 - 1)
ready = functools.partial(os.write, 1, b"ready\\n")
"""
COUNTED_LOOP = "for step in range(1, 10**6):\n    LOSS.item()\n"


def in_a_function(source):
    return f"def train():\n{textwrap.indent(source, '    ')}train()\n"


@pytest.fixture(autouse=True)
def short_watch(monkeypatch):
    monkeypatch.setattr(attach, "_MAX_WATCH_SECONDS_ON_GPU", 0)


@pytest.mark.parametrize(
    ("source", "is_stuck"),
    [
        (in_a_function(COUNTED_LOOP.replace("LOSS", "busy")), False),
        (in_a_function(COUNTED_LOOP.replace("LOSS", "stuck")), True),
        (in_a_function("for batch in iter(object, None):\n    busy.item()\n"), False),
        (in_a_function("while True:\n    busy.item()\n"), None),
        (in_a_function("for epoch in range(9):\n    for batch in [busy] * 999:\n        batch.item()\n"), None),
        (in_a_function("while True:\n    for micro_step in range(1):\n        busy.item()\n"), None),
        (
            "for epoch in range(9):\n" + textwrap.indent(in_a_function(COUNTED_LOOP.replace("LOSS", "stuck")), "    "),
            True,
        ),
        ("stuck.item()\n", True),
        ("while True:\n    time.sleep(600)\n    step = 1\n", True),
    ],
    ids=[
        "a counter",
        "a counter that stays",
        "a batch",
        "no variable",
        "the same batch",
        "one inner step",
        "an inner counter",
        "no loop",
        "asleep",
    ],
)
def test_only_evidence_decides_whether_the_process_is_stuck(tmp_path, source, is_stuck):
    with running([sys.executable, job(tmp_path, f"{LOOKS_LIKE_CUDA}ready()\n{source}")], cwd=tmp_path) as (process, _):
        assert api.attach(process.pid).is_stuck is is_stuck


def test_a_loop_outside_a_function_cannot_be_judged(ddprepro, tmp_path):
    source = f"{LOOKS_LIKE_CUDA}ready()\n{COUNTED_LOOP.replace('LOSS', 'busy')}"
    with running([sys.executable, job(tmp_path, source)], cwd=tmp_path) as (process, _):
        result = ddprepro("attach", process.pid, "--json=-", "--record", tmp_path / "kept")
    report = json.loads(result.stdout)
    assert (result.returncode, report["stuck"], report["findings"]) == (0, None, [])
    assert "cannot tell" in result.stderr and "job.py:12" in report["places"][0]
    assert api.check_recordings(tmp_path / "kept").is_stuck is None


@needs_stand_in
@pytest.mark.parametrize(("wait", "suspects"), [("busy.item", []), ("SLEEP if rank else stuck.item", [[1]])])
def test_backward_passes_show_the_progress_of_a_loop_outside_a_function(tmp_path, wait, suspects):
    loop = f"""\
wait = {wait.replace("SLEEP", "functools.partial(time.sleep, 600)")}
weight = torch.ones(1, requires_grad=True)
for step in range(10**6):
    weight.sum().backward()
    step or ready()
    wait()
"""
    source = JOIN_ON_STAND_IN + LOOKS_LIKE_CUDA + loop
    with running([*FORKED, job(tmp_path, source)], 2, cwd=tmp_path) as (launcher, _):
        report = api.attach(launcher.pid)
    assert (report.is_stuck, [finding.suspect_ranks for finding in report.findings]) == (bool(suspects), suspects)


@needs_stand_in
def test_a_loop_that_is_always_inside_backward_is_not_stuck(tmp_path):
    loop = """\
weight = torch.ones(1, requires_grad=True)
weight.register_hook(lambda _: busy.item() and None)
ready()
for step in range(10**6):
    weight.sum().backward()
"""
    with running([*FORKED, job(tmp_path, JOIN_ON_STAND_IN + LOOKS_LIKE_CUDA + loop)], 2, cwd=tmp_path) as (launcher, _):
        assert api.attach(launcher.pid).is_stuck is False
