"""Tests of the terminal output: at 80 columns, outside Linux, and after an early Ctrl-C."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest
from builders import CLI, ROOT, assert_usage_error, started
from hypothesis import given, settings
from hypothesis import strategies as st

from ddprepro.cli.line_wrapping import wrap_command, wrap_styled
from ddprepro.text import printable

STORED = ROOT / "tests" / "stored" / "1" / "run.json"


def on_a_terminal(*arguments):
    """Run ddprepro on a terminal that has 80 columns, and return its output."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with started([*CLI, *arguments], stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "dumb"}):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # reading fails when the terminal has no more output
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    return printable(shown.decode())


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "unused_parameters", "bypass_wrapper", "--verbose"],
        ["list"],
        ["explain", "gan_double_forward"],
        ["explain", "collective_skipped"],
        ["diagnose", "LOG"],
        [
            "check",
            "--",
            sys.executable,
            "-c",
            "import multiprocessing as m; [m.set_start_method('fork') for _ in 'ab']",
        ],
        ["check", "--from", STORED.parent / "recordings" / "node0", "--strict"],
        ["merge", STORED],
        ["run", "spectral_norm", "--torch", "a version that is not one, and makes a long message"],
    ],
    ids=lambda arguments: str(arguments[0]),
)
def test_at_80_columns_only_a_single_long_word_overflows(arguments, tmp_path):
    (tmp_path / "log").write_text("RuntimeError: Expected to mark a variable ready only once. " + "and so on " * 20)
    shown = on_a_terminal(*(tmp_path / "log" if word == "LOG" else word for word in arguments))
    lines = shown.rpartition("ddprepro check:")[2].splitlines()  # ddprepro does not wrap the job's own output
    assert len(lines) > 1
    assert [line for line in lines if len(line.rstrip()) > 80 and len(line.strip(" $\\").split()) > 1] == []


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.text("ab- \n", max_size=60), st.sampled_from(["", "bold"])), max_size=5))
def test_wrapping_keeps_every_word_and_its_style(parts):
    wrapped = wrap_styled(parts, 20)
    assert "".join(text for text, _ in wrapped).split() == "".join(text for text, _ in parts).split()
    letters = [[(c, style) for text, style in each for c in text if not c.isspace()] for each in (parts, wrapped)]
    assert letters[0] == letters[1]


def test_a_wide_matrix_and_a_long_diff_line_stay_readable(tmp_path):
    report = json.loads(STORED.read_text())
    runs = [report | {"environment": report["environment"] | {"torch": f"2.{minor}.0"}} for minor in range(9)]
    (tmp_path / "wide.json").write_text(json.dumps({"schema": 1, "runs": runs}))
    lines = on_a_terminal("merge", tmp_path / "wide.json").splitlines()
    headers = [line.split()[1:] for line in lines if line.startswith("case ")]
    assert len(headers) > 1
    assert [version for header in headers for version in header] == [f"2.{minor}.0" for minor in range(9)]
    shown = on_a_terminal("explain", "gan_double_forward")
    assert re.search(r"(?m)^\+ .*# FIX:.*\n\+ {8,}\w", shown)


def test_the_ending_of_the_job_moves_below_a_long_verdict():
    assert re.search(r"(?m)^ddprepro check: .* ran\n  \(.* status 0\)$", on_a_terminal("check", "--", "true"))


def test_a_pipe_gets_whole_lines(ddprepro):
    assert ddprepro("list", env={"COLUMNS": "40"}).stdout == ddprepro("list").stdout


def test_a_wrapped_command_can_be_pasted():
    command = "printf '[%s]' 'one  argument' " + "word " * 20 + "$'a b\\nc'"
    wrapped = wrap_command("  ", command, 30)
    assert max(map(len, wrapped.splitlines())) <= 30
    assert subprocess.check_output(["bash", "-c", wrapped[4:]]) == subprocess.check_output(["bash", "-c", command])


def test_the_time_of_a_case_is_not_longer_than_the_time_of_the_run(ddprepro):
    result = ddprepro("run", "marked_ready_twice", "--jobs=3", "--json", "-")
    (case,) = json.loads(result.stdout)["cases"]
    shown, whole = (float(re.search(text, result.stderr)[1]) for text in (r"/gloo, (\S+) s\)", r"reproduced in (\S+)"))
    assert shown == pytest.approx(case["elapsed"], abs=0.051)
    assert shown <= whole
    assert case["seconds"] == pytest.approx(sum(script["seconds"] for script in case["scripts"]), abs=0.01)
    assert "warm" not in result.stderr


def run_with_prelude(prelude, *arguments):
    """Run ddprepro in a Python process that first runs the code in `prelude`."""
    code = f"import os, sys\n{prelude}\nfrom ddprepro.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


PRETEND_MACOS = """
import subprocess, typer, zoneinfo
sys.platform = "darwin"
del os.sched_getaffinity
sys.modules.update(dict.fromkeys(["fcntl", "psutil", "resource", "multiprocessing.reduction"]))
"""


def test_outside_linux_merge_and_the_analysis_of_a_recording_work():
    assert (
        "collective_skipped"
        in run_with_prelude(PRETEND_MACOS, "check", "--from", STORED.parent / "recordings" / "hang").stderr
    )
    assert "reproduced" in run_with_prelude(PRETEND_MACOS, "merge", STORED).stdout


@pytest.mark.parametrize("command", ["run spectral_norm", "run-all", "matrix --torch 2.11", "env", "check true"])
def test_outside_linux_running_says_that_it_needs_linux(command):
    assert_usage_error(run_with_prelude(PRETEND_MACOS, *command.split()), "needs Linux")


@pytest.mark.parametrize("module", ["ddprepro.errors", "typer", "pydantic_core", "rich.console", "psutil"])
def test_ctrl_c_during_an_import_prints_no_traceback(module):
    interrupts = f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == {module!r} and os.kill(os.getpid(), 2))"
    as_in_a_terminal = "import signal; signal.signal(2, signal.default_int_handler)"  # a background job ignores it
    result = run_with_prelude(f"{as_in_a_terminal}\n{interrupts}", "run", "spectral_norm")
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)
