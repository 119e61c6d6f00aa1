"""Tests of usage errors, which give one line and exit status 2, and of the commands that run no script."""

import json
import re
import subprocess
import sys
import venv

import pytest
import typer
from builders import ROOT, assert_usage_error, cases_of, write_case

from ddprepro import __version__
from ddprepro.catalog.case import load_case
from ddprepro.catalog.selection import find_case
from ddprepro.cli.commands import build_app
from ddprepro.errors import UsageError


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run spectral_nrom", ["spectral_nrom", "did you mean 'spectral_norm'"]),
        ("run ./nowhere", ["nowhere", "case folder"]),
        ("run spectral_norm --gpus 0", ["--gpus", "0"]),
        ("run spectral_norm --gpus 100000", ["--gpus", "100000"]),
        ("run spectral_norm --timeout nan", ["--timeout"]),
        ("run spectral_norm --jobs 0", ["--jobs"]),
        ("run spectral_norm --json /proc/version/report.json", ["cannot write --json"]),
        ("run spectral_norm --junit .", ["is a folder"]),
        ("run spectral_norm --json same --markdown same", ["different"]),
        ("run spectral_norm --log-dir /proc/logs", ["--log-dir"]),
        ("run spectral_norm --python /no/python", ["/no/python"]),
        ("run spectral_norm --python true", ["true", "Python"]),
        ("run spectral_norm --python python3 --torch 2.11", ["--python", "--torch"]),
        ("run spectral_norm --torch banana", ["banana", "2.11"]),
        ("run spectral_norm --torch 1.2", ["1.6"]),
        ("run spectral_norm --torch affected --nnodes 2", ["affected", "one version"]),
        ("matrix --torch affected", ["2.11"]),
        ("run spectral_norm --nnodes 2", ["--node-rank"]),
        ("run spectral_norm --nnodes 2 --node-rank 2", ["--node-rank", "0 to 1"]),
        ("run spectral_norm --nnodes 2 --node-rank 1 --rdzv-endpoint localhost:http", ["HOST:PORT"]),
        ("run-all --tag forun", ["did you mean 'forum'"]),
        ("run-all --shard 0/2", ["I/N"]),
        ("run-all --cases-dir .", ["no case"]),
        ("list zzzzz", ["zzzzz"]),
        ("new .", ["exists"]),
        ("env --remove 1.9", ["1.9"]),
        ("merge nothing.json", ["nothing.json"]),
        ("check -- train.py", ["train.py", "python"]),
        ("check --steps 0 -- true", ["--steps"]),
        ("check", ["give a command", "--from"]),
        ("check --ignore same_sample -- touch ran", ["did you mean 'same_samples'"]),
        ("check --ignore bypass_wrapper -- touch ran", ["is a case", "gradients_not_averaged"]),
        ("check --cases-dir nowhere -- touch ran", ["nowhere"]),
        ("check --record kept -- train.py", ["train.py", "python"]),
        ("check --record /proc/kept -- touch ran", ["--record", "/proc/kept"]),
        ("check --record kept --json kept/recording.json -- touch ran", ["would overwrite"]),
        ("check --from nowhere", ["nowhere", "recording"]),
        ("check --from . -- true", ["--from"]),
        ("run peer_gone", ["explain peer_gone"]),
        ("explain parameters_difer", ["did you mean 'parameters_differ'"]),
    ],
)
def test_bad_arguments(ddprepro, tmp_path, arguments, words):
    assert_usage_error(ddprepro(*arguments.split(), cwd=tmp_path), *words)
    assert list(tmp_path.iterdir()) == []


def test_an_interpreter_without_torch(ddprepro, tmp_path):
    venv.create(tmp_path / "bare")
    assert_usage_error(ddprepro("run", "spectral_norm", "--python", tmp_path / "bare"), "import torch")


def test_cuda_without_a_gpu(ddprepro):
    result = ddprepro("run", "spectral_norm", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert_usage_error(result, "GPU")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("title =", "title", "TOML"),
        ("title =", "titel =", "'titel'.*did you mean 'title'"),
        ("message =", "mesage =", r"'expect\[1\].mesage'.*did you mean 'message'"),
        ("kind =", "knd =", "did you mean 'kind'"),
        ('launcher = "python"', "requires.gpu = 1", "'scripts.broken.requires.gpu'; did you mean 'gpus'"),
        ('"error"', '"eror"', "'wrong_result'"),
        ('"no such setting"', '"("', "regular expression"),
        ('role = "launcher"', 'role = "launcher"\ntorch = "2.12"', "version range"),
        ('"no such setting"', '"a{99999999999}"', "regular expression"),
        ("title =", 'recommended = "broken"\ntitle =', "recommended"),
        ('role = "launcher"', "", r"'expect\[1\].role'.*missing"),
        ("scripts.broken", "scripts.fixed_other", "fixed_other.py"),
        ("scripts.broken", "scripts.other", "'other'"),
        ('launcher = "python"', 'file = "../x.py"', "folder"),
    ],
)
@pytest.mark.quick
def test_a_malformed_case_toml(tmp_path, old, new, words):
    record = write_case(tmp_path / "case") / "case.toml"
    record.write_text(record.read_text().replace(old, new))
    with pytest.raises(UsageError, match=words):
        load_case(record.parent)


def test_a_missing_script_stops_everything_before_it_runs(ddprepro, tmp_path):
    write_case(tmp_path / "a", broken=f"open({str(tmp_path / 'ran')!r}, 'w')")
    (write_case(tmp_path / "b") / "broken.py").unlink()
    assert_usage_error(ddprepro("run-all", "--cases-dir", tmp_path), "broken.py")
    assert not (tmp_path / "ran").exists()


def test_a_new_case_runs_even_when_saved_on_windows(ddprepro, tmp_path):
    assert ddprepro("new", "my bug", cwd=tmp_path).returncode == 0
    for path in (tmp_path / "my bug").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert cases_of(ddprepro("run", "./my bug", "--json", "-", cwd=tmp_path))["my bug"]["verdict"] == "reproduced"


@pytest.mark.quick
def test_ids_ignore_letter_case_and_hyphens():
    assert find_case("Spectral-Norm").id == "spectral_norm"


def test_list_puts_the_forum_first_and_searches(ddprepro):
    cases = json.loads(ddprepro("list", "--json", "-").stdout)["cases"]
    assert ["forum" in case["tags"] for case in cases[:6]] == [True] * 5 + [False]
    assert set(cases[0]) == {"id", "title", "tags", "path"}
    listed = ddprepro("list", "eaddrinuse").stdout
    assert "port_in_use" in listed
    assert "spectral_norm" not in listed
    assert "summary_writer" not in ddprepro("list", "hang").stdout  # its page says "changes"


def test_explain_shows_the_page_and_the_diff(ddprepro):
    shown = ddprepro("explain", "spectral_norm").stdout
    assert "Cause" in shown
    assert "\n+        self.model = build_model()  # FIX" in shown


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("marked_ready_twice", "+            hidden = checkpoint(self.block, hidden, use_reentrant=False)"),
        ("shm_exhausted", "- /dev/shm: 8m\n+ /dev/shm: 1g"),
        ("invalid_device_ordinal", "+ ranks: 1"),
    ],
)
def test_explain_shows_the_fix_that_the_page_recommends(ddprepro, case, change):
    assert change in ddprepro("explain", case).stdout


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color(ddprepro, variables, coloured):
    shown = ddprepro("explain", "spectral_norm", env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": "", **variables})
    assert ("\x1b[" in shown.stdout) == coloured


def test_env_says_which_cases_can_run(ddprepro):
    shown = ddprepro("env", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "2 ranks on cpu with gloo" in shown
    assert re.search(r"skipped cuda_tensor_workers: .*1 CUDA GPU", shown)


def test_version_and_completion(ddprepro):
    assert ddprepro("--version").stdout == f"ddprepro {__version__}\n"
    completion_request = {"_DDPREPRO_COMPLETE": "complete_bash", "COMP_WORDS": "ddprepro run spec", "COMP_CWORD": "2"}
    assert ddprepro(env=completion_request).stdout.split() == ["spectral_norm"]


def test_the_harness_never_imports_torch():
    code = "import sys, ddprepro.reproduce.run_commands, ddprepro.check.analysis; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.quick
def test_help_groups_every_command_with_its_whole_summary_as_the_docs_show(ddprepro):
    text = ddprepro("--help", env={"COLUMNS": "80"}).stdout
    for name, command in typer.main.get_command(build_app()).commands.items():
        summary = command.help.partition("\n\n")[0]
        assert f" {name} {summary}" in " ".join(text.split())
    assert text in (ROOT / "docs" / "commands.md").read_text()
