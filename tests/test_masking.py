"""Tokens and passwords stay out of what ddprepro stores, and ordinary text stays as it is."""

import json
import shutil
import stat
import sys

import pytest
from builders import ROOT, job

from ddprepro import api
from ddprepro.evidence.collectives import CollectiveTable, DictKeys
from ddprepro.masking import Masker

pytestmark = pytest.mark.quick

HF = "hf_" + "aB3dE5gH7j" * 3
HEX = "0123456789abcdef" * 2 + "01234567"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"401 for {HF}.", "401 for ***."),
        ("ghp_" + "a1" * 18, "***"),
        ("key sk-proj-" + "Ab1" * 12, "key ***"),
        ("id AKIA" + "IOSFODNN7EXAMPLE", "id ***"),
        ("postgres://me:p@ss!word@db:5432/runs", "postgres://me:***@db:5432/runs"),
        (f"git+https://{HEX}@example.org/x", "git+https://***@example.org/x"),
        ("GET /a?X-Amz-Signature=0a1b2c&b=1", "GET /a?X-Amz-Signature=***&b=1"),
        ("{'Authorization': 'Bearer abc.DEF.123'}", "{'Authorization': 'Bearer ***'}"),
        ("+ export DB_PASSWORD=hunter", "+ export DB_PASSWORD=***"),
        ("train.py --api-key letmein --lr 1", "train.py --api-key *** --lr 1"),
        ("train.py --hub_token=letmein", "train.py --hub_token=***"),
        ("Namespace(password='two words', lr=0.1)", "Namespace(password='***', lr=0.1)"),
        ('{"client_secret": "abc"}', '{"client_secret": "***"}'),
        ('os.environ.setdefault("HF_TOKEN", "letmein-now")', 'os.environ.setdefault("HF_TOKEN", "***")'),
        ("getenv(\n    'DB_PASSWORD',\n    'abc',\n)", "getenv(\n    'DB_PASSWORD',\n    '***',\n)"),
        ('db_password: str | None = "abc"', 'db_password: str | None = "***"'),
        ('add_argument("--hf-token", type=str, default="abc")', 'add_argument("--hf-token", type=str, default="***")'),
        ('{"hf_token":\n    "letmein-now"}', '{"hf_token":\n    "***"}'),
        ('PASSWORD   = (\n    "abc"\n)', 'PASSWORD   = (\n    "***"\n)'),
        ("password: hunter2", "password: ***"),
        ('os.environ["MY_TOKEN"] = "letmein-now"', 'os.environ["MY_TOKEN"] = "***"'),
        ("invalid token=s3cr3t-value, retrying", "invalid token=***, retrying"),
        (f'wandb.login(key="{HEX}")', 'wandb.login(key="***")'),
        (f"wandb login {HEX}", "wandb login ***"),
        ("curl -s -u me:hunter2 host", "curl -s -u me:*** host"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIE\nabc=\n-----END", "***-----END"),
    ],
)
def test_a_secret_is_masked(text, masked):
    assert Masker().text(text) == masked
    assert Masker().text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "token = tokenizer(text)",
        "next_token = logits[:, -1].argmax()",
        "password = args.password",
        "login(token=os.environ['HF_TOKEN'])",
        "from_pretrained(name, token=args.token, use_auth_token=True)",
        "--pad_token <pad> --eos-token </s> --max_tokens 512 --use_auth_token train.json",
        "eos_token='<|endoftext|>', TOKENIZERS_PARALLELISM=false",
        "KeyError: 'token'",
        'columns = ["token", "sentence_label"]; add_argument("--password", "-p", help="Your own")',
        'add_argument("--pad-token", default="[PADDING]"); add_argument("--key", default="input_ids")',
        'add_argument("--token"); add_argument("--name", default="experiment-1")',
        "the token is invalid; a password is required",
        'Unexpected key(s) in state_dict: "module.layer1.0.downsample.0.weight"',
        "wait timeout after 300000ms, key: '/default_pg/0//cpu//0/1'",
        "https://example.org:8080/a@b tcp://127.0.0.1:29500",
        f"commit {HEX}; hf_hub_download; task-1234567890-abcdefghijklmnop",
        "forward_pass=12.5ms time per token: 0.00123456",
    ],
)
def test_ordinary_text_is_kept(text):
    assert Masker().text(text) == text


def test_no_example_log_of_the_catalog_changes():
    for record in (ROOT / "cases").rglob("case.toml"):
        text = record.read_text()
        assert Masker().text(text).splitlines() == text.splitlines(), record


def test_the_secrets_in_a_command_are_masked():
    command = ["env", "API_KEY=a b", "sh", "--password", "two words", "--token", "--lr", "1", "wandb", "login", HEX]
    masked = ["env", "API_KEY=***", "sh", "--password", "***", "--token", "--lr", "1", "wandb", "login", "***"]
    assert Masker().command(command) == masked


def test_a_recording_and_a_report_are_private_and_hold_no_secret(ddprepro, tmp_path):
    source = f"""\
import os, subprocess, sys
subprocess.Popen(["sh", "-c", "sleep 5; true", "--api-key", "left-running"], stdout=subprocess.DEVNULL, stderr=-3)
print("connecting with", sys.argv[2], os.environ["SERVICE_TOKEN"], file=sys.stderr)
raise ValueError("{HF}" + " was refused for " + sys.argv[2])
"""
    command = [sys.executable, job(tmp_path, source), "--password", "opensesame"]
    flags = ["--record", "kept", "--json", "report.json"]
    result = ddprepro("check", *flags, "--", *command, cwd=tmp_path, env={"SERVICE_TOKEN": "fromtheenvironment"})
    assert "connecting with opensesame" in result.stderr  # the job's own output is not changed
    written = [tmp_path / "report.json", *(tmp_path / "kept").iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "kept", *written)] == [0o700, *[0o600] * 3]
    text = "".join(path.read_text() for path in written) + result.stderr.partition("ddprepro check:")[2]
    assert not [secret for secret in (HF, "opensesame", "fromtheenvironment", "left-running") if secret in text]
    report = json.loads(written[0].read_text())
    assert "*** was refused for ***" in report["findings"][0]["message"]
    assert {"schema": 1} | api.check_recordings(tmp_path / "kept").as_data() == report


def test_a_recording_that_was_stored_with_a_secret_gives_a_masked_report(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "1" / "recordings" / "spawn", tmp_path / "old")
    log = tmp_path / "old" / "events.jsonl"
    log.write_text(log.read_text().replace("cannot pickle", f"{HF} cannot pickle"))
    report = json.dumps(api.check_recordings(tmp_path / "old").as_data())
    assert "*** cannot pickle" in report and HF not in report


def test_a_diagnosis_quotes_no_secret(ddprepro, tmp_path):
    log = f'Traceback (most recent call last):\n  File "a.py", line 1, in f\nValueError: bad {HF}\n'
    result = ddprepro("diagnose", "--json", tmp_path / "report.json", input=log)
    assert "ValueError: bad ***" in result.stdout and HF not in (tmp_path / "report.json").read_text()
    assert stat.S_IMODE((tmp_path / "report.json").stat().st_mode) == 0o600


def test_a_long_value_is_masked_to_its_end():
    assert Masker().text("--password=" + "x1" * 400 + " next") == "--password=*** next"


def test_the_recorded_keys_of_a_dict_are_masked():
    table = CollectiveTable(dicts=[DictKeys("sums", True, ("'loss'", f"'{HF}'"))])
    assert Masker().fields(table).dicts == [DictKeys("sums", True, ("'loss'", "'***'"))]


@pytest.mark.parametrize("kept", [6, 12, 21])
def test_the_start_of_a_secret_is_masked_in_text_that_was_shortened(kept):
    secret = "correct-horse-battery9"
    masker = Masker(variables={"DB_PASSWORD": secret})
    assert masker.text(f"denied for {secret[:kept]}") == "denied for ***"
    assert masker.text(f"denied for {secret[:kept]}... (rank 1)") == "denied for ***... (rank 1)"
    assert Masker().text(f"postgres://me:{secret[:kept]}...") == "postgres://me:***..."


@pytest.mark.parametrize(
    "text",
    [
        "correct answers: 3",
        "tcp://node1:29500...",
        "tcp://[::1]:29500...",
        "(tcp://node1:29500)...",
        "'http://localhost:8080'...",
        "incorrect",
    ],
)
def test_text_that_only_looks_like_a_shortened_secret_is_kept(text):
    assert Masker(variables={"DB_PASSWORD": "correct-horse-battery9"}).text(text) == text
