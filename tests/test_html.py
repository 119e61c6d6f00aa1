"""Tests of the HTML reports that need no browser: their files, their source lines, their charts and their diffs."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest
from builders import HEALTHY, ROOT, assert_usage_error, write_case
from hypothesis import given, settings
from hypothesis import strategies as st
from rule_tools import at, call, calls, recording, wait

from ddprepro.catalog.case import load_case
from ddprepro.catalog.fix_diff import reported_diff
from ddprepro.catalog.selection import BuiltInCatalog
from ddprepro.check.analysis import analyse
from ddprepro.evidence.recorded_frames import _fields_with_frames
from ddprepro.html_report.charts import curves
from ddprepro.html_report.sources import Sources
from ddprepro.masking import Masker
from ddprepro.probe import protocol
from ddprepro.probe.protocol import NOTEBOOK_CELL_PREFIX, Frame, UncaughtException
from ddprepro.probe.replay import formats

pytestmark = pytest.mark.quick

STORED = ROOT / "tests" / "stored" / "1"
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\n" + "c2VjcmV0\n" * 12 + "-----END PRIVATE KEY-----"


@pytest.mark.parametrize(
    "words",
    [
        ["merge", STORED / "run.json"],
        ["merge", STORED / "matrix.json"],
        *(["check", "--from", STORED / "recordings" / name] for name in ("hang", "calls", "spawn", "node0")),
    ],
)
def test_a_stored_file_gives_a_page_that_replaces_only_an_earlier_page(ddprepro, tmp_path, words):
    page = tmp_path / "page.html"
    statuses = [ddprepro(*words, "--html", page).returncode for _ in range(2)]
    assert statuses in ([0, 0], [1, 1])
    assert page.read_bytes().isascii()
    assert page.read_text().endswith("</html>\n")
    page.write_text("<!DOCTYPE html>\n<html>my own page about ddprepro</html>")
    assert_usage_error(ddprepro(*words, "--html", page), "not an earlier --html report")
    assert "my own page" in page.read_text()


@pytest.mark.parametrize("command", [["check", "--", "true"], ["compare", "--", "true"], ["attach", "1"], ["run", "x"]])
def test_two_reports_cannot_share_a_destination(ddprepro, tmp_path, command):
    result = ddprepro(command[0], "--json=out", "--html=./out", *command[1:], cwd=tmp_path)
    assert_usage_error(result, "--json and --html")


def test_a_page_cannot_replace_a_part_of_the_recording(ddprepro, tmp_path):
    result = ddprepro("check", "--record=kept", "--html=kept/events.jsonl", "--", "true", cwd=tmp_path)
    assert_usage_error(result, "--html", "recording")


def test_the_libraries_of_the_pages_are_imported_only_for_html():
    command = [sys.executable, "-X", "importtime", "-m", "ddprepro", "check", "--from", STORED / "recordings" / "hang"]
    for flags, is_imported in (["--json=-"], False), (["--html=-"], True):
        imports = subprocess.run([*command, *flags], capture_output=True, text=True).stderr
        assert bool(re.search(r"\| +(jinja2|pygal)\n", imports)) == is_imported


def test_a_secret_of_the_environment_is_masked_in_the_source_and_in_the_error(ddprepro, tmp_path):
    (tmp_path / "job.py").write_text("value = 'plain-words-1'\nraise ValueError(value)\n")
    variables = {"MY_PASSWORD": "plain-words-1"}
    page = ddprepro("check", "--html=-", "--", sys.executable, "job.py", cwd=tmp_path, env=variables).stdout
    assert ("plain-words-1" in page, page.count('class="number"')) == (False, 4)


def excerpt(folder, data, line, source, file="train.py"):
    (folder / file).write_bytes(data)
    frame = Frame(file, line, "main", source)
    found = Sources([frame], folder, Masker()).around(frame.location)
    return {number: text.striptags() for number, text in found.lines.items()}


@pytest.mark.parametrize(
    "data",
    [
        "\n\nx = '\xe9'\nf()\n".encode(),
        "\n\nx = '\xe9'\nf()".encode("utf-8-sig"),
        "\r\n\r\nx = '\xe9'\r\nf()\r\n".encode(),
        "\x0c\n# coding: latin-1\nx = '\xe9'\nf()\n".encode("latin-1"),
    ],
)
def test_a_file_as_users_save_it_keeps_its_line_numbers(tmp_path, data):
    lines = excerpt(tmp_path, data, 4, "f()")
    assert (lines[3], lines[4], max(lines)) == ("x = '\xe9'", "f()", 4)


def test_a_private_key_that_starts_above_the_excerpt_is_masked(tmp_path):
    lines = excerpt(tmp_path, f'KEY = """{PRIVATE_KEY}"""\nf()\n'.encode(), 15, "f()")
    assert (lines[15], len(lines), "c2VjcmV0" in str(lines)) == ("f()", 7, False)


@pytest.mark.parametrize(
    ("data", "file"),
    [(b"a\ng()\n", "train.py"), (b"a\nf()\n", "notes.txt"), (b"\xff\nf()\n", "train.py"), (b"a\n", "train.py")],
)
def test_only_the_recorded_line_is_shown_of_a_file_that_is_not_the_source(tmp_path, data, file):
    assert excerpt(tmp_path, data, 2, "f()", file) == {2: "f()"}


def test_a_pipe_is_not_read_and_a_cell_of_a_notebook_has_its_line(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    for frame in Frame("pipe.py", 2, "main", "f()"), Frame(f"{NOTEBOOK_CELL_PREFIX}3", 2, "main", "f()"):
        assert list(Sources([frame], tmp_path, Masker()).around(frame.location).lines) == [2]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.none() | st.floats()] * 2), min_size=1, max_size=40), st.booleans())
def test_any_values_can_be_drawn(pairs, is_marked):
    chart = curves(dict(enumerate(pairs, 1)), 1 if is_marked else None)
    if any(value is not None and abs(value) < 1e99 for pair in pairs for value in pair):
        assert chart.startswith("<svg")
        assert not re.search(r"\b(nan|inf|script)\b|no_data", chart)


def test_a_curve_is_broken_at_a_value_that_is_not_finite():
    chart = curves(dict(enumerate([(value, None) for value in (1, 2, math.nan, 3, 4)], 1)), None)
    assert chart.count('class="line reactive') == 2


def test_a_rank_that_is_only_behind_when_the_job_is_stopped_is_not_marked():
    stopped = recording(ending="steps", returncode=None, calls=calls([call(1)] * 3, [call(1)] * 2))
    details = analyse(stopped, BuiltInCatalog()).details
    (grid,) = details.last_collectives
    assert (details.mismatches, details.stacks, grid.mismatch) == ([], [], None)
    assert [[cell.is_known for cell in column.cells] for column in grid.columns] == [[True] * 3, [True, True, False]]


def test_the_one_rank_that_differs_at_the_mismatch_keeps_its_column():
    by_rank = [[call(rank + 1), call(50, "barrier" if rank == 30 else "all_reduce")] for rank in range(40)]
    states = [wait(0, "all_reduce", 50), wait(30, "barrier", 50)]
    hang = recording(ending="deadlock", returncode=None, deadlock=states, calls=calls(*by_rank))
    (grid,) = filter(None, analyse(hang, BuiltInCatalog()).details.mismatches)
    assert (grid.mismatch, len(grid.columns), len(grid.omitted_ranks)) == (2, 12, 28)
    assert [30] in [column.ranks for column in grid.columns]


def test_the_diff_in_a_report_has_the_launch_settings_and_no_secret(tmp_path):
    shared = f'KEY = """{PRIVATE_KEY}"""\n'
    folder = write_case(tmp_path / "case", broken=f"{shared}a = 1\n", fixed=f"{shared}a = 2\n")
    diff = reported_diff(load_case(folder))
    assert {"- launcher: python", "+ launcher: torchrun", "-a = 1", "+a = 2"} <= set(diff)
    assert "c2VjcmV0" not in json.dumps(diff)


def test_a_long_diff_is_cut_and_a_script_that_is_not_text_is_no_error(tmp_path):
    folder = write_case(tmp_path / "case", fixed=HEALTHY + "pass\n" * 1000)
    assert len(reported_diff(load_case(folder))) == 401
    Path(folder, "fixed.py").write_bytes(b"# coding: latin-1\n# \xe9\n")
    assert len(reported_diff(load_case(folder))) == 1


def test_a_secret_in_the_arguments_or_variables_of_a_case_is_masked_everywhere(ddprepro, tmp_path):
    top = """args = ["--token", "first-value"]\nenv = {MY_TOKEN = "it's-second-value"}"""
    folder = write_case(tmp_path / "case", top=f"{top}\n[scripts.fixed]\nenv = {{}}")
    assert "-value" not in json.dumps(reported_diff(load_case(folder)))
    report = json.loads((STORED / "run.json").read_text())
    command = shlex.join(["env", "MY_TOKEN=it's-second-value", "python", "broken.py", "--token", "first-value"])
    seen = "cannot log in with first-value or it's-second-value"
    report["cases"][0]["scripts"][0] |= {"outcome": "unexpected", "command": command, "seen": seen}
    (tmp_path / "run.json").write_text(json.dumps(report))
    page = ddprepro("merge", tmp_path / "run.json", "--html=-").stdout
    assert ("cannot log in with *** or ***" in page, "-value" in page) == (True, False)


def test_ranks_with_the_same_traceback_keep_their_own_messages():
    events = [(rank, UncaughtException("OSError", f"cannot read shard {rank}", [at(3)])) for rank in (0, 1)]
    (stack,) = analyse(recording(*events, returncode=1), BuiltInCatalog()).details.stacks
    assert stack.ranks == [0, 1]
    assert [(each.ranks, each.message[-1]) for each in stack.messages] == [([0], "0"), ([1], "1")]


def test_the_root_in_a_smaller_process_group_is_a_global_rank():
    table = calls(*[[call(1, "broadcast", root=1)]] * 2)
    table.logs[:] = [replace(log, rank=2 * log.rank + 1, world_size=4, members=[1, 3]) for log in table.logs]
    (grid,) = analyse(recording(calls=table), BuiltInCatalog()).details.last_collectives
    assert grid.columns[0].cells[0].text == "broadcast float32[1] root=3"


def test_frames_are_looked_for_in_every_class_of_event_that_names_them():
    for record_class in filter(is_dataclass, [*vars(protocol).values(), *vars(formats).values()]):
        named = {field.name for field in fields(record_class) if "Frame" in str(field.type)}
        assert named <= set(_fields_with_frames(record_class))
