"""Tests for known errors, which have a signature but no scripts: the built-in ones, and those that a user writes."""

import json
import re
import sys

import pytest
from builders import assert_usage_error

from ddprepro import api
from ddprepro.catalog.known_error import load_known_error
from ddprepro.catalog.selection import all_cases, all_catalog_items, built_in_known_errors
from ddprepro.diagnose.next_steps_text import has_several_causes, how_to_confirm, numbered_causes
from ddprepro.diagnose.signature_selftest import example_log_problems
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
CATALOG = all_catalog_items()
WITH_SEVERAL_CAUSES = [item for item in CATALOG if has_several_causes(item)]
SECONDARY_ERRORS = [known_error for known_error in built_in_known_errors() if known_error.record.kind != "cause"]


@pytest.fixture
def user_folder(tmp_path):
    folder = tmp_path / "known" / "no_seat"
    folder.mkdir(parents=True)
    (folder / "case.toml").write_text(RECORD)
    (folder / "README.md").write_text("# The licence server is down\n\n## Fix\n\nAsk for a seat.\n")
    return folder


@pytest.mark.parametrize("known_error", built_in_known_errors(), ids=lambda known_error: known_error.id)
def test_a_known_error_has_a_valid_record_page_and_signature(known_error):
    assert load_known_error(known_error.folder) == known_error
    assert known_error.id not in {case.id for case in all_cases()}
    assert known_error.page().startswith(f"# {known_error.record.title}\n")
    headings = re.findall(r"(?m)^## (.*)", known_error.page())
    if known_error in SECONDARY_ERRORS:
        assert headings[:3] == ["Symptom", "Cause", "Fix"]
    else:
        assert headings == ["Symptom", "Cause", "Tell them apart", "Fix", "Sources"]
    assert example_log_problems(known_error, CATALOG) == []


@pytest.mark.parametrize("item", WITH_SEVERAL_CAUSES, ids=lambda item: item.id)
def test_a_page_with_several_causes_has_a_fix_for_each_and_lists_its_sources(item):
    numbers = [cause.partition(".")[0] for cause in numbered_causes(item)]
    assert numbers and re.findall(r"(?m)^(\d+)\. ", item.fix()) == numbers
    assert item.record.sources
    assert all(source.url in item.page() for source in item.record.sources if source.url)
    assert "DEBUG=DETAIL" not in item.page()


@pytest.mark.parametrize("item", WITH_SEVERAL_CAUSES, ids=lambda item: item.id)
def test_advice_does_not_refer_to_a_cause_by_its_number(item):
    """The numbered list of causes is not always printed with this advice."""
    assert not re.search(r"\b(is|are|means?|suspect|suggests|points? to|cause) [1-9][.,;: ]", how_to_confirm(item))


@pytest.mark.parametrize("known_error", SECONDARY_ERRORS, ids=lambda known_error: known_error.id)
def test_a_secondary_error_is_recognized_both_in_a_log_and_in_an_exception(known_error):
    error_line = known_error.record.signature.must_match[0]
    notes = api.diagnose(text=error_line).notes
    # For a killed process, diagnose reports host_oom_kill instead of a note.
    assert [note.kind for note in notes] == ([] if known_error.id == "killed" else [known_error.id])
    exception_type, _, message = error_line.partition(":")
    failure = Failure(
        Process("rank"), RaisedException(exception_type, message, [Frame("spawn.py", 1, "spawn_main", "")], 0.0)
    )
    may_be_root_cause = known_error.id in ("timeout", "killed", "worker_gone", "failed_first_collective")
    assert failure.secondary_error == (None if may_be_root_cause else known_error)


def test_diagnose_matches_a_user_defined_known_error(ddprepro, user_folder, tmp_path):
    result = ddprepro(
        "diagnose", "--cases-dir", tmp_path, "--json", tmp_path / "out.json", input="no seat is free on port 1"
    )
    (match,) = json.loads((tmp_path / "out.json").read_text())["matches"]
    assert (match["case"], match["fix"]) == ("no_seat", "Ask for a seat.")
    assert match["command"] == f"ddprepro explain {user_folder}"
    assert (result.returncode, "ddprepro run" in result.stdout) == (0, False)
    assert "Ask for a seat." in ddprepro("explain", user_folder).stdout
    self_test = ddprepro("diagnose", "--check-signatures", "--cases-dir", tmp_path)
    assert self_test.returncode == 0
    assert "1 signature" in self_test.stdout


def test_check_matches_a_user_defined_known_error(check, user_folder, tmp_path):
    result = check(sys.executable, "-c", "raise OSError('no seat is free on port 1')", flags=["--cases-dir", tmp_path])
    assert result.cases == ["no_seat"]
    assert "Ask for a seat." in result.stderr
    assert f"ddprepro explain {user_folder}" in result.stderr


def test_a_misspelled_key_in_a_known_error_is_a_usage_error(ddprepro, user_folder, tmp_path):
    (user_folder / "case.toml").write_text(RECORD.replace("title", "titel"))
    assert_usage_error(ddprepro("diagnose", "--cases-dir", tmp_path, input="x"), "did you mean 'title'")


def test_list_separates_known_errors_from_cases(ddprepro):
    listed = json.loads(ddprepro("list", "--json", "-").stdout)
    assert [row["id"] for row in listed["cases"]] == [case.id for case in all_cases()]
    assert [row["id"] for row in listed["entries"]] == [known_error.id for known_error in built_in_known_errors()]
