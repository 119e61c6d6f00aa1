"""Tests of `check --record` and `check --from` on recordings that are incomplete, damaged, or from several nodes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from random import Random

import pytest
from builders import CLI, FORKED, ROOT, assert_usage_error, can_run, job, started, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from rule_tools import PRELUDE, ranks_in

from ddprepro import api
from ddprepro.cli.printer import Printer
from ddprepro.cli.screens.check import show_report
from ddprepro.evidence.storage import EVENTS_FILE, SUMMARY_FILE
from ddprepro.reproduce.launch.ports import reserved_port

STORED = ROOT / "tests" / "stored" / "1" / "recordings"


def edited_copy(folder, name, file, change):
    """Copy a stored recording into `folder`, and apply `change` to the bytes of one of its files."""
    copy = shutil.copytree(STORED / name, folder / name)
    (copy / file).write_bytes(change((copy / file).read_bytes()))
    return copy


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (EVENTS_FILE, lambda text: text[: text.rindex(b"\n{")], r"\d+ of its \d+"),
        (EVENTS_FILE, lambda text: text[:-20], "not JSON"),
        (EVENTS_FILE, lambda text: b"", "not JSON"),
        (EVENTS_FILE, lambda text: (STORED / "node0" / EVENTS_FILE).read_bytes(), "another recording"),
        (EVENTS_FILE, lambda text: text.replace(b'"rank": 0', b'"rank": "zero"'), "rank: Input"),
        (EVENTS_FILE, lambda text: Random(0).randbytes(5000), "not JSON"),
        (EVENTS_FILE, lambda text: text.replace(b'"world_size": 2', b'"world_size": 10000000000'), "world size"),
        (SUMMARY_FILE, lambda text: text[:100], "not JSON"),
        (SUMMARY_FILE, lambda text: b"[]", "damaged"),
        (SUMMARY_FILE, lambda text: b"[" * 100_000, "not JSON"),
        (SUMMARY_FILE, lambda text: text.replace(b'"recording": 1', b'"recording": 2'), "format 2"),
        (SUMMARY_FILE, lambda text: text + b" " * 64_000_000, "64 MB"),
        (SUMMARY_FILE, lambda text: b"cos\nsystem\n(S'touch ran'\ntR.", "not JSON"),
    ],
)
def test_damaged_recording_is_rejected(tmp_path, file, change, words):
    with pytest.raises(api.UsageError, match=words):
        api.check_recordings(edited_copy(tmp_path, "hang", file, change))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file", "change"),
    [
        (EVENTS_FILE, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
        (SUMMARY_FILE, lambda text: json.dumps(json.loads(text), indent=2).encode("utf-8-sig")),
        (EVENTS_FILE, lambda text: text + b'{"event": "half a li'),  # SIGKILL arrived during a save.
        (EVENTS_FILE, lambda text: text.replace(b'"facts": {}', b'"facts": {"added later": 1}')),
        (EVENTS_FILE, lambda text: text.replace(b'"reaped"', b'"a later kind"')),
    ],
)
def test_harmless_edits_do_not_change_the_report(tmp_path, file, change):
    assert api.check_recordings(edited_copy(tmp_path, "hang", file, change)) == api.check_recordings(STORED / "hang")


def json_paths(data, path=()):
    """Yield the keys and indices that lead to each value in parsed JSON."""
    yield path
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield from json_paths(data[key], (*path, key))


@pytest.mark.quick
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from([["hang"], ["calls"], ["spawn"], ["node0", "node1"]]), st.integers(0, 2**32))
def test_any_changed_value_gives_a_printable_report_or_a_usage_error(tmp_path_factory, names, seed):
    random = Random(seed)
    folder = tmp_path_factory.mktemp("changed")

    def change(text):
        lines = list(map(json.loads, text.splitlines()))
        *parents, last = random.choice(list(json_paths(lines))[1:])
        container = lines
        for key in parents:
            container = container[key]
        container[last] = random.choice([None, -1, 10**30, 1e308, "", "\x1b[2J\ud800\n", [], {}, [[]], True])
        return "\n".join(map(json.dumps, lines)).encode()

    copy = edited_copy(folder, names[0], random.choice([EVENTS_FILE, SUMMARY_FILE]), change)
    try:
        report = api.check_recordings([copy, *(STORED / name for name in names[1:])])
    except api.UsageError as error:
        assert str(copy) in str(error)
    else:
        with (folder / "shown").open("w") as shown:
            show_report(Printer(shown), report)
        assert "\x1b[2J" not in (folder / "shown").read_text() + json.dumps(report.as_data())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "other", "words"),
    [
        (lambda text: text, "node0", "contain rank 0"),
        (lambda text: text, "spawn", "no rank"),
        (lambda text: text.replace(b'"job": "', b'"job": "another'), "node1", "different runs"),
        (lambda text: text.replace(b'"world_size": 2', b'"world_size": 4'), "node1", "4 and 2"),
    ],
)
def test_recordings_of_different_jobs_are_rejected(tmp_path, change, other, words):
    with pytest.raises(api.UsageError, match=words):
        api.check_recordings([edited_copy(tmp_path, "node0", EVENTS_FILE, change), STORED / other])


@pytest.mark.quick
def test_nodes_may_have_the_same_pids_and_different_clocks(tmp_path):
    def as_on_another_node(text):
        first, *events = map(json.loads, text.splitlines())
        pid = next(event["pid"] for event in events if event["event"] == "joined")
        node0_pid = next(
            json.loads(line)["pid"] for line in (STORED / "node0" / EVENTS_FILE).open() if '"joined"' in line
        )
        text = "\n".join(map(json.dumps, [first, *(event | {"time": event["time"] - 10**6} for event in events)]))
        return text.replace(f": {pid},", f": {node0_pid},").encode()

    merged = api.check_recordings([STORED / "node0", edited_copy(tmp_path, "node1", EVENTS_FILE, as_on_another_node)])
    assert merged.findings == api.check_recordings([STORED / "node0", STORED / "node1"]).findings


@pytest.mark.quick
def test_non_empty_folder_is_rejected_before_the_command_runs(ddprepro, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert_usage_error(ddprepro("check", "--record", ".", "--", "touch", "ran", cwd=tmp_path), "not empty")
    assert os.listdir(tmp_path) == ["notes"]


def test_recording_cut_off_by_sigkill_keeps_its_findings_and_rank_locations(ddprepro, tmp_path):
    source = PRELUDE.replace("model(inputs)", "model.module(inputs)") + "step(data[rank::2])\ntime.sleep(600)"
    command = [*CLI, "check", "--record=kept", "--", *FORKED, job(tmp_path, source)]

    def has_both_ranks_asleep():
        if not (tmp_path / "kept" / SUMMARY_FILE).exists():
            return False
        places = api.check_recordings(tmp_path / "kept").last_places
        return [(ranks_in(place), "job.py:14: time.sleep(600)" in place) for place in places] == [({0, 1}, True)]

    with started(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, start_new_session=True) as harness:
        wait_until(has_both_ranks_asleep)
        os.killpg(harness.pid, signal.SIGKILL)
    result = ddprepro("check", "--from", tmp_path / "kept", "--json", "-")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ending"], report["findings"][0]["case"]) == (1, "cut_off", "bypass_wrapper")
    assert has_both_ranks_asleep() and "job.py:14" in result.stderr
    assert "exit status" in report["not_checked"][0]


def test_two_real_nodes_are_merged_and_a_node_of_another_run_is_rejected(tmp_path):
    script = job(
        tmp_path, PRELUDE + "step(data)\nmodel.module.bias.data += rank\nstep(data)\ndist.barrier()\ntime.sleep(1)"
    )
    with reserved_port() as port:
        variables = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}

        def node(rank):
            command = [*CLI, "check", f"--record=node{rank}", "--", sys.executable, script]
            return started(command, cwd=tmp_path, env=variables | {"RANK": str(rank)})

        with node(0) as first, node(1) as second:
            stderr = first.communicate()[1] + second.communicate()[1]
    assert (first.returncode, second.returncode) == (0, 0), stderr  # Neither node alone has a finding.
    (finding,) = api.check_recordings([tmp_path / "node0", tmp_path / "node1"]).findings
    assert finding.rule == "state_differs_before_step"
    assert any(re.search(r"up to 1(?!\.?\d)", line) for line in finding.evidence)  # the size of the difference
    with pytest.raises(api.UsageError, match="different runs"):
        api.check_recordings([tmp_path / "node0", STORED / "node1"])


@pytest.mark.skipif(not can_run("unshare -m mount -t tmpfs small /tmp"), reason="needs permission to mount")
def test_full_recording_disk_does_not_affect_the_job_or_its_findings(tmp_path):
    (tmp_path / "small").mkdir()
    line = f"head -c 1M /dev/zero > small/filler; sleep 1; echo finished; {sys.executable} -c '1 / 0'"
    mount = 'mount -t tmpfs -o size=64k small small && "$@"; echo $?; $0 -m ddprepro check --from small/kept --json=-'
    check = [*CLI, "check", "--record=small/kept", "--json=report.json", "sh", "-c", line]
    command = ["unshare", "-m", "sh", "-c", mount, sys.executable, *check]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    job_output, status, stored_report = result.stdout.split("\n", 2)
    assert (job_output, status, json.loads(stored_report)["ending"]) == ("finished", "2", "cut_off")
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert "ZeroDivisionError" in finding["message"]
    assert "incomplete" in result.stderr and "No space left" in result.stderr
