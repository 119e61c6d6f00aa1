"""Failures that are recognised but not run: the catalog's, and a user's."""

import json
import re
import sys

import pytest
from builders import assert_usage_error

from ddprepro import api
from ddprepro.catalog.known_error import load_entry
from ddprepro.catalog.selection import all_cases, all_catalog_items, built_in_known_errors
from ddprepro.diagnose.advice import has_several_causes, numbered_causes
from ddprepro.diagnose.signature_selftest import sample_problems
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.model import Process, RaisedException
from ddprepro.probe.protocol import Frame

pytestmark = pytest.mark.quick

RECORD = """
title = "The licence server is down"

[signature]
must_match = "OSError: no seat is free on port 27000"
must_not_match = "OSError: no seat is free"

[[signature.rules]]
message = "no seat is free on port {n}"
confidence = "certain"
"""
KNOWN = all_catalog_items()
FAMILIES = [known for known in KNOWN if has_several_causes(known)]
SYMPTOMS = [entry for entry in built_in_known_errors() if entry.record.kind != "cause"]


@pytest.fixture
def own(tmp_path):
    folder = tmp_path / "known" / "no_seat"
    folder.mkdir(parents=True)
    (folder / "case.toml").write_text(RECORD)
    (folder / "README.md").write_text("# The licence server is down\n\n## Fix\n\nAsk for a seat.\n")
    return folder


@pytest.mark.parametrize("entry", built_in_known_errors(), ids=lambda entry: entry.id)
def test_lint(entry):
    assert load_entry(entry.folder) == entry
    assert entry.id not in {case.id for case in all_cases()}
    assert entry.page().startswith(f"# {entry.record.title}\n")
    headings = re.findall(r"(?m)^## (.*)", entry.page())
    if entry in SYMPTOMS:
        assert headings[:3] == ["Symptom", "Cause", "Fix"]
    else:
        assert headings == ["Symptom", "Cause", "Tell them apart", "Fix", "Sources"]
    assert sample_problems(entry, KNOWN) == []


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.id)
def test_a_family_has_a_fix_for_each_cause_and_its_sources(family):
    numbers = [cause.partition(".")[0] for cause in numbered_causes(family)]
    assert numbers and re.findall(r"(?m)^(\d+)\. ", family.fix()) == numbers
    assert family.record.sources
    assert all(source.url in family.page() for source in family.record.sources if source.url)
    assert "DEBUG=DETAIL" not in family.page()


@pytest.mark.parametrize("entry", SYMPTOMS, ids=lambda entry: entry.id)
def test_a_log_and_an_exception_are_judged_by_the_same_entry(entry):
    said = entry.record.signature.must_match[0]
    notes = api.diagnose(text=said).notes
    assert [note.kind for note in notes] == ([] if entry.id == "killed" else [entry.id])  # host_oom_kill says more
    kind, _, message = said.partition(":")
    failure = Failure(Process("rank"), RaisedException(kind, message, [Frame("spawn.py", 1, "spawn_main", "")], 0.0))
    may_be_the_cause = entry.id in ("timeout", "killed", "worker_gone", "failed_first_collective")
    assert failure.after_effect == (None if may_be_the_cause else entry)


def test_diagnose_names_a_user_s_entry(ddprepro, own, tmp_path):
    result = ddprepro(
        "diagnose", "--cases-dir", tmp_path, "--json", tmp_path / "out.json", input="no seat is free on port 1"
    )
    (match,) = json.loads((tmp_path / "out.json").read_text())["matches"]
    assert (match["case"], match["fix"], match["command"]) == ("no_seat", "Ask for a seat.", f"ddprepro explain {own}")
    assert (result.returncode, "ddprepro run" in result.stdout) == (0, False)
    assert "Ask for a seat." in ddprepro("explain", own).stdout
    assert (
        "1 signature checked, 0 problems" in ddprepro("diagnose", "--check-signatures", "--cases-dir", tmp_path).stdout
    )


def test_check_uses_a_user_s_signatures(check, own, tmp_path):
    result = check(sys.executable, "-c", "raise OSError('no seat is free on port 1')", flags=["--cases-dir", tmp_path])
    assert result.cases == ["no_seat"]
    assert f"Fix: Ask for a seat.\n  More: ddprepro explain {own}" in result.stderr


def test_a_mistake_in_an_entry_is_named(ddprepro, own, tmp_path):
    (own / "case.toml").write_text(RECORD.replace("title", "titel"))
    assert_usage_error(ddprepro("diagnose", "--cases-dir", tmp_path, input="x"), "did you mean 'title'")


def test_list_keeps_entries_apart_from_what_can_be_run(ddprepro):
    listed = json.loads(ddprepro("list", "--json", "-").stdout)
    assert [row["id"] for row in listed["cases"]] == [case.id for case in all_cases()]
    assert [row["id"] for row in listed["entries"]] == [entry.id for entry in built_in_known_errors()]
