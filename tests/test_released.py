"""What a release offered still works, and what a user stored with one opens whole. stored/1 is from format 1."""

import json
import shutil
import sys

import pytest
import typer
from builders import ROOT, write_case

from ddprepro import __version__, api
from ddprepro.catalog.case import Case, load_case
from ddprepro.catalog.selection import all_cases
from ddprepro.cli import main
from ddprepro.cli.commands import build_app
from ddprepro.diagnose import Diagnosis, Match, diagnose_sources, diagnose_text
from ddprepro.diagnose import __all__ as diagnose_names
from ddprepro.diagnose.reading.sources import Source, open_sources
from ddprepro.errors import UsageError
from ddprepro.evidence.storage import LOG, SUMMARY, read_recording
from ddprepro.probe.protocol import as_line
from ddprepro.reproduce.formats.lines import matrix_rows
from ddprepro.reproduce.results.reading import read_report

pytestmark = pytest.mark.quick

STORED = ROOT / "tests" / "stored" / "1"
RECORDINGS = STORED / "recordings"
WORDING = ("checked", "not_checked", "text", "cause", "fix", "tell_apart")  # for people, and free to improve


def stored(name):
    return json.loads((STORED / name).read_text())


def assert_holds(new, old, reworded=()):
    """Keys may have been added, at any depth."""
    if isinstance(old, dict):
        for key, value in old.items():
            if key in reworded:
                assert type(new[key]) is type(value)
            else:
                assert_holds(new[key], value, reworded)
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item, reworded)
    else:
        assert new == old


def test_every_command_flag_and_case_id_is_still_there():
    released, commands = stored("interface.json"), typer.main.get_command(build_app()).commands
    for name, flags in released["flags"].items():
        assert set(flags.split()) <= {flag for parameter in commands[name].params for flag in parameter.opts}
    assert set(released["cases"].split()) <= {case.id for case in all_cases()}


def test_the_public_functions():
    assert __version__ and callable(main)
    assert {"Diagnosis", "Match", "diagnose_sources", "diagnose_text"} <= set(diagnose_names)
    log, cases = STORED / "diagnose.log", all_cases()
    for diagnosis in (
        diagnose_text(log.read_text(), cases),
        diagnose_text(text=log.read_text(), cases=cases),
        diagnose_sources(open_sources([str(log)]), cases),
        diagnose_sources(sources=[Source("mine", [log.read_text()], rank=None)], cases=cases),
    ):
        (match,) = diagnosis.matches
        assert isinstance(diagnosis, Diagnosis) and isinstance(match, Match) and isinstance(match.case, Case)
        assert (match.case.id, match.confidence, match.ranks, match.location) == (
            "ddp_attribute",
            "likely",
            [1],
            "train.py:31",
        )
        assert [note.kind for note in diagnosis.notes] == ["after_effect"]
    with pytest.raises(UsageError):
        list(open_sources([str(STORED / "no such log")]))


def test_the_json_of_diagnose(ddprepro):
    result = ddprepro("diagnose", "diagnose.log", "--json", "-", cwd=STORED)
    assert result.returncode == 0
    assert_holds(json.loads(result.stdout), stored("diagnose.json"), WORDING)


def test_the_json_of_check(ddprepro):
    result = ddprepro("check", "--json", "-", "--", sys.executable, "check_job.py", cwd=STORED)
    assert result.returncode == 1
    assert_holds(json.loads(result.stdout), stored("check.json"), WORDING)


@pytest.mark.parametrize("name", ["run.json", "matrix.json"])
def test_reports_open_whole(name):
    assert_holds(read_report(str(STORED / name)).model_dump(mode="json", by_alias=True), stored(name))


def test_a_report_that_has_an_upstream_fix_only_in_its_reason_keeps_its_cell(tmp_path):
    report = stored("run.json")
    report["cases"][0] |= {"verdict": "unaffected", "reason": "fixed upstream in 2.12; see it fail: ddprepro run x"}
    (tmp_path / "old.json").write_text(json.dumps(report))
    opened = read_report(str(tmp_path / "old.json"))
    assert (opened.cases[0].fixed_upstream_in, matrix_rows(opened)[1][1]) == ("2.12", "fixed upstream")


def test_a_record_opens_whole(tmp_path):
    folder = write_case(tmp_path / "case")
    shutil.copy(STORED / "case.toml", folder)
    case = load_case(folder)
    assert [expected.kind for expected in case.record.expect] == ["error", "exit", "hang", "wrong_result"]
    assert [(s.name, s.launcher, s.requires.gpus) for s in case.scripts] == [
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
def test_a_recording_opens_whole(name):
    recording = read_recording(RECORDINGS / name)
    opened = [recording.nodes[0], [as_line(seen.event, seen.pid, seen.time) for seen in recording.events]]
    events = list(map(json.loads, (RECORDINGS / name / LOG).read_text().splitlines()[1:]))
    assert_holds(json.loads(json.dumps(opened, default=vars)), [stored(RECORDINGS / name / SUMMARY)["node"], events])


@pytest.mark.parametrize(
    ("names", "found"),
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
def test_a_recording_keeps_its_findings(names, found):
    report = api.check_recordings([RECORDINGS / name for name in names])
    assert {finding.rule: finding.location for finding in report.findings} == found
