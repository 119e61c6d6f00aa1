"""Tests that run the diagnose command as a user does."""

import fcntl
import gzip
import json
import subprocess
import sys
import termios
from random import Random

import pytest
from builders import CLI, run_as_a_user, started, wait_until

from ddprepro.catalog.selection import all_cases

LOG = """Traceback (most recent call last):
  File "train.py", line 31, in main
    model.generate(prompt)
AttributeError: 'DistributedDataParallel' object has no attribute 'generate'
"""
RECORD = """
title = "The shard index is stale"
launcher = "python"

[[expect]]
kind = "hang"
calls = ["all_gather"]

[signature]
must_match = "LookupError: shard 12 is not in the index"
must_not_match = "LookupError: shard twelve is not in the index"

[[signature.rules]]
message = "shard {n} is not in the index"
confidence = "certain"
"""


@pytest.fixture
def user_cases(tmp_path):
    def write(record=RECORD):
        folder = tmp_path / "cases" / "stale_index"
        folder.mkdir(parents=True)
        for name, text in {"case.toml": record, "broken.py": "", "fixed.py": ""}.items():
            (folder / name).write_text(text)
        return folder.parent

    return write


def test_pasted_log_gives_the_case_cause_fix_and_command(ddprepro):
    result = ddprepro("diagnose", input=LOG)
    assert result.returncode == 0
    assert result.stdout.startswith("ddp_attribute (likely)")
    for part in ("train.py:31", "line 4: AttributeError", "\nCause: ", "\nFix: ", "ddprepro run ddp_attribute\n"):
        assert part in result.stdout


def test_json_alone_goes_to_standard_output(ddprepro):
    report = json.loads(ddprepro("diagnose", "-", "--json", "-", input=LOG).stdout)
    (match,) = report["matches"]
    assert (report["schema"], match["case"], match["confidence"]) == (1, "ddp_attribute", "likely")
    assert match["evidence"] == [{"source": "stdin", "line": 4, "text": LOG.splitlines()[-1]}]


def test_no_match_exits_1(ddprepro):
    result = ddprepro("diagnose", input="KeyError: 'labels'\n")
    assert result.returncode == 1
    assert "does not recognise" in result.stdout.splitlines()[0] and "line 1: KeyError" in result.stdout


def test_a_timeout_gives_the_next_step_and_names_the_candidates(ddprepro):
    result = ddprepro("diagnose", input="[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)")
    assert result.returncode == 0
    text = " ".join(result.stdout.split())
    hangs = [case for case in all_cases() if case.hang_calls]
    assert text.startswith("A collective timed out") and "py-spy" in text
    assert f"Possible causes: {', '.join(case.id for case in hangs)}" in text


def test_a_torchrun_log_folder_gives_the_ranks(ddprepro, tmp_path):
    for rank, text in enumerate(["RuntimeError: Connection closed by peer", LOG, LOG]):
        folder = tmp_path / "none_x1" / "attempt_0" / str(rank)
        folder.mkdir(parents=True)
        (folder / "stdout.log").touch()
        (folder / "stderr.log").write_text(text)
    (tmp_path / "weights.pt").write_bytes(Random(0).randbytes(5000))
    (match,) = json.loads(ddprepro("diagnose", tmp_path, "--json", "-").stdout)["matches"]
    assert (match["case"], match["ranks"]) == ("ddp_attribute", [1, 2])


@pytest.mark.parametrize("data", [gzip.compress(LOG.encode(), mtime=0), LOG.encode("utf-16")], ids=["gzip", "utf-16"])
def test_pipe_whose_first_byte_arrives_alone(data):
    with started([*CLI, "diagnose"], stdin=subprocess.PIPE, text=False, bufsize=0) as process:
        process.stdin.write(data[:1])
        wait_until(lambda: fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4)) == bytes(4))
        assert process.communicate(data[1:])[0].startswith(b"ddp_attribute")


@pytest.mark.parametrize(
    "data",
    [LOG.encode(), gzip.compress(LOG.encode(), mtime=0)[:-8], ("\ufeff" + LOG).encode("utf-16-be")],
    ids=["not compressed", "gzip without its end", "big-endian utf-16"],
)
def test_content_decides_how_a_file_is_read(ddprepro, tmp_path, data):
    (tmp_path / "log.gz").write_bytes(data)
    assert ddprepro("diagnose", tmp_path / "log.gz").stdout.startswith("ddp_attribute")


def test_several_files_are_one_log(ddprepro, tmp_path):
    (tmp_path / "job.out").touch()
    (tmp_path / "job.err.gz").write_bytes(gzip.compress(LOG.encode()))
    result = ddprepro("diagnose", "job.out", "job.err.gz", cwd=tmp_path)
    assert (result.returncode, "job.err.gz, line 4" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("content", "keyword"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (Random(0).randbytes(5000), "binary"),
        (b"\x1f\x8bnot gzip at all", "cannot read"),
        (gzip.compress(LOG.encode())[:5], "cannot read"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "binary", "damaged", "cut in the header", "missing"],
)
def test_bad_input_exits_2_with_one_line(ddprepro, tmp_path, content, keyword):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    result = ddprepro("diagnose", tmp_path / "log")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert keyword in result.stderr


def test_the_json_report_never_replaces_the_log(ddprepro, tmp_path):
    (tmp_path / "log").write_text(LOG)
    assert ddprepro("diagnose", "log", "--json", "./log", cwd=tmp_path).returncode == 2
    assert (tmp_path / "log").read_text() == LOG


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.touch(0),
        lambda path: path.mkdir(0),
        lambda path: path.symlink_to(path),
        lambda path: path.write_bytes(b"\x1f\x8bnot gzip at all"),
    ],
    ids=["file", "folder", "loop", "damaged"],
)
def test_unreadable_file_in_a_folder_is_reported_and_the_rest_is_diagnosed(tmp_path, make):
    make(tmp_path / "rank0.log")
    (tmp_path / "rank1.log").write_text(LOG)
    result = run_as_a_user("diagnose", tmp_path, "--json", tmp_path / "report.json")
    assert result.returncode == 0, result.stderr
    assert "ddp_attribute" in result.stdout and str(tmp_path / "rank0.log") in result.stdout
    assert [note["kind"] for note in json.loads((tmp_path / "report.json").read_text())["notes"]] == ["unreadable"]


def test_a_report_in_the_folder_is_not_taken_for_a_log(ddprepro, tmp_path):
    for log, status in ((LOG, 0), ("step 1", 1)):
        (tmp_path / "train.log").write_text(log)
        assert ddprepro("diagnose", tmp_path, "--json", tmp_path / "report.json").returncode == status


@pytest.mark.parametrize("steps", [3, 30_000])
@pytest.mark.parametrize(("step", "end"), [("step 1\r", "\r"), ("step 1\r\n", "\r\n"), ("10%\r99%\n", "\n")])
def test_line_numbers_for_each_type_of_line_end(ddprepro, tmp_path, steps, step, end):
    (tmp_path / "log").write_bytes((step * steps + LOG.replace("\n", end) + step * steps).encode())
    (match,) = json.loads(ddprepro("diagnose", tmp_path / "log", "--json", "-").stdout)["matches"]
    assert (match["evidence"][0]["line"], match["location"]) == (steps + 4, "train.py:31")


def test_markup_and_escape_codes_in_a_log_are_not_interpreted(ddprepro):
    result = ddprepro("diagnose", input=LOG.replace("generate'", "[bold]x[/red] :smile: \x1b]0;title\x07\x1bc\x9b2J'"))
    assert "[bold]x[/red] :smile:" in result.stdout
    assert not set(result.stdout) & set("\x1b\x07\x9b")


def test_torch_is_not_imported():
    command = [sys.executable, "-X", "importtime", "-m", "ddprepro", "diagnose"]
    result = subprocess.run(command, input=LOG, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ddprepro.diagnose" in imported
    assert "torch" not in imported


def test_user_cases_are_matched_together_with_the_catalog(ddprepro, user_cases):
    folder = user_cases()
    result = ddprepro("diagnose", "--cases-dir", folder, "--json", "-", input=f"shard 7 is not in the index\n{LOG}")
    commands = [match["command"] for match in json.loads(result.stdout)["matches"]]
    assert commands == [f"ddprepro run {folder / 'stale_index'}", "ddprepro run ddp_attribute"]


def test_user_hang_case_is_a_candidate_for_a_timeout(ddprepro, user_cases):
    folder, log = user_cases(), "Timed out waiting 5000ms for recv operation"
    assert "stale_index" in ddprepro("diagnose", "--cases-dir", folder, input=log).stdout
    matches = json.loads(ddprepro("diagnose", "--cases-dir", folder, "--json", "-", input=log).stdout)["matches"]
    assert "wait in all_gather" in next(match["tell_apart"] for match in matches if match["case"] == "stale_index")


@pytest.mark.parametrize(
    ("change", "status", "keyword"),
    [
        (("", ""), 0, "0 problems"),
        (("shard 12", "part 12"), 1, "must_match[1] matches nothing"),
        (("twelve", "12"), 1, "must_not_match[1] matches"),
        (("confidence", "confidance"), 2, "'signature.rules[1].confidance'; did you mean 'confidence'?"),
        (("must_match", "must_mach"), 2, "did you mean 'must_match'?"),
        (("{n}", "{number}"), 2, "{number}"),
        (("{n} is not in the index", "{n}"), 2, "too short"),
    ],
)
def test_users_can_check_their_signatures(ddprepro, user_cases, change, status, keyword):
    result = ddprepro("diagnose", "--check-signatures", "--cases-dir", user_cases(RECORD.replace(*change)))
    assert result.returncode == status
    assert keyword in result.stdout + result.stderr


def test_user_signature_can_ask_for_error_details(ddprepro, user_cases):
    folder = user_cases(RECORD.replace("[signature]", '[signature]\ndetails = "devices"'))
    log = "LookupError: shard 7 is not in the index of cuda:1, but of cpu"
    (match,) = json.loads(ddprepro("diagnose", "--cases-dir", folder, "--json", "-", input=log).stdout)["matches"]
    (fact,) = match["facts"]
    assert "cuda:1" in fact and "cpu" in fact


@pytest.mark.parametrize(
    ("name", "command"),
    [("case.toml", ["diagnose"]), ("README.md", ["diagnose"]), ("broken.py", ["explain", "stale_index"])],
)
def test_case_file_that_is_not_utf_8_is_a_usage_error(ddprepro, user_cases, name, command):
    path = user_cases() / "stale_index" / name
    path.write_bytes("# one\n# caf\xe9\n".encode("cp1252"))
    result = ddprepro(*command, "--cases-dir", path.parent.parent, input=LOG)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert str(path) in result.stderr and "UTF-8" in result.stderr and "line 2" in result.stderr
