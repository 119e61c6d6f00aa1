"""Tests that released interfaces still work, and that files written by a release can still be read.

Only what the user docs show is released: commands, flags, ids, JSON keys, case.toml keys and `ddprepro.api`. The
wording of messages is not. Internal readers are imported here only to open stored files. stored/1 has format 1.
"""

import json
import shutil
import sys

import pytest
import typer
from builders import ROOT, write_case

from ddprepro import api
from ddprepro.catalog.case import load_case
from ddprepro.catalog.selection import all_cases
from ddprepro.cli.commands import build_app
from ddprepro.evidence.storage import EVENTS_FILE, SUMMARY_FILE, read_recording
from ddprepro.probe.protocol import as_line
from ddprepro.reproduce.formats.result_text import matrix_rows
from ddprepro.reproduce.results.report_reader import read_report

pytestmark = pytest.mark.quick

STORED = ROOT / "tests" / "stored" / "1"
RECORDINGS = STORED / "recordings"
# The values of these keys are text for people. Their wording may change, but their type may not.
DIAGNOSE_TEXT_KEYS = ("title", "text", "cause", "fix", "tell_apart")
CHECK_TEXT_KEYS = ("message", "evidence", "fix", "checked", "not_checked")


def stored(name):
    return json.loads((STORED / name).read_text())


def assert_compatible(new, old, reworded=()):
    """Assert that `new` has every key and value of `old`. It may have more keys, and new text under `reworded`."""
    if isinstance(old, dict):
        for key, value in old.items():
            if key in reworded:
                assert type(new[key]) is type(value)
            else:
                assert_compatible(new[key], value, reworded)
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_compatible(new_item, old_item, reworded)
    else:
        assert new == old


def test_every_command_flag_and_case_id_is_still_there():
    released, commands = stored("interface.json"), typer.main.get_command(build_app()).commands
    for name, flags in released["flags"].items():
        assert set(flags.split()) <= {flag for parameter in commands[name].params for flag in parameter.opts}
    assert set(released["cases"].split()) <= {case.id for case in all_cases()}


def test_the_documented_library():
    functions = {"run", "check", "check_recordings", "attach", "diagnose"}
    assert functions | {"RunReport", "CheckReport", "Finding", "Diagnosis", "Listener", "UsageError"} <= set(
        api.__all__
    )
    assert all(getattr(api, name) for name in api.__all__)
    log = STORED / "diagnose.log"
    for diagnosis in (api.diagnose(log), api.diagnose(text=log.read_text())):
        assert isinstance(diagnosis, api.Diagnosis)
        (match,) = diagnosis.matches
        assert (match.case.id, match.confidence) == ("ddp_attribute", "likely")
        assert (match.ranks, match.location) == ([1], "train.py:31")
        assert [note.kind for note in diagnosis.notes] == ["after_effect"]
    with pytest.raises(api.UsageError):
        api.diagnose(STORED / "no such log")


def test_the_json_of_diagnose(ddprepro):
    result = ddprepro("diagnose", "diagnose.log", "--json", "-", cwd=STORED)
    assert result.returncode == 0
    report, old_report = json.loads(result.stdout), stored("diagnose.json")
    assert_compatible(report, old_report, DIAGNOSE_TEXT_KEYS)
    for key in ("matches", "notes"):  # lines quoted from the log are never reworded
        assert_compatible(report[key][0]["evidence"], old_report[key][0]["evidence"])


def test_the_json_of_check(ddprepro):
    result = ddprepro("check", "--json", "-", "--", sys.executable, "check_job.py", cwd=STORED)
    assert result.returncode == 1
    assert_compatible(json.loads(result.stdout), stored("check.json"), CHECK_TEXT_KEYS)


@pytest.mark.parametrize("name", ["run.json", "matrix.json"])
def test_stored_reports_lose_no_data(name):
    assert_compatible(read_report(str(STORED / name)).model_dump(mode="json", by_alias=True), stored(name))


def test_old_report_that_gives_an_upstream_fix_only_as_text_keeps_its_matrix_cell(tmp_path):
    report = stored("run.json")
    report["cases"][0] |= {"verdict": "unaffected", "reason": "fixed upstream in 2.12; see it fail: ddprepro run x"}
    (tmp_path / "old.json").write_text(json.dumps(report))
    opened = read_report(str(tmp_path / "old.json"))
    assert opened.cases[0].fixed_upstream_in == "2.12"
    assert "fixed" in matrix_rows(opened)[1][1]


def test_stored_case_record_loses_no_data(tmp_path):
    folder = write_case(tmp_path / "case")
    shutil.copy(STORED / "case.toml", folder)
    case = load_case(folder)
    assert [expected.kind for expected in case.record.expect] == ["error", "exit", "hang", "wrong_result"]
    assert [(script.name, script.launcher, script.requires.gpus) for script in case.scripts] == [
        ("broken", "torchrun", 1),
        ("fixed", "torchrun", 1),
        ("fixed_in_a_cell", "notebook", 0),
    ]


@pytest.mark.parametrize(
    ("frame", "error", "confidence"),
    [
        ('"shards.py", line 3, in read_shard\n    index[n]', "stale (since Monday) in the index", "certain"),
        ('"other.py", line 3, in read_shard\n    index[n]', "stale (since Monday) in the index", "possible"),
        ('"shards.py", line 3, in rebuild\n    index[n]', "stale (since Monday) in the index", None),
        ('"copy.py", line 3, in deepcopy\n    index[n]', "stale (since Monday) in the index", None),
        ('"train.py", line 3, in main\n    read_shard(n)', None, "possible"),
    ],
)
def test_each_key_of_a_signature_keeps_its_meaning(frame, error, confidence):
    log = f"Traceback (most recent call last):\n  File {frame}\n"
    log += f"LookupError: shard 12 of train.v2 is {error}" if error else ""
    matches = api.diagnose(text=log, cases_dir=STORED / "signature").matches
    assert [(match.case.id, match.confidence) for match in matches] == (
        [("signature", confidence)] if confidence else []
    )


@pytest.mark.parametrize("name", ["node0", "node1", "hang", "calls", "spawn"])
def test_stored_recording_loses_no_data(name):
    recording = read_recording(RECORDINGS / name)
    opened = [recording.nodes[0], [as_line(logged.event, logged.pid, logged.time) for logged in recording.events]]
    events = list(map(json.loads, (RECORDINGS / name / EVENTS_FILE).read_text().splitlines()[1:]))
    assert_compatible(
        json.loads(json.dumps(opened, default=vars)), [stored(RECORDINGS / name / SUMMARY_FILE)["node"], events]
    )


@pytest.mark.parametrize(
    ("names", "locations"),
    [
        (["hang"], {"collective_skipped": "hang.py:16"}),
        (["calls"], {"step_skipped": "train.py:7"}),
        (["spawn"], {"unpicklable_object": "spawn.py:2"}),
        (["node0"], {"same_order_each_epoch": "train.py:14"}),
        (
            ["node1", "node0"],
            {
                "gradients_not_averaged": "train.py:12",
                "same_order_each_epoch": "train.py:14",
                "same_samples": "train.py:14",
            },
        ),
    ],
)
def test_stored_recording_keeps_its_rules_and_locations(names, locations):
    report = api.check_recordings([RECORDINGS / name for name in names])
    assert {finding.rule: finding.location for finding in report.findings} == locations
