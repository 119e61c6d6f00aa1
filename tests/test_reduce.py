"""`reduce` on small jobs: each kind of failure, what the case holds, and how a reduction ends."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import tomli
from builders import CLI, JOBS, JOIN, TORCHRUN, assert_usage_error, cases_of, started

from ddprepro import api
from ddprepro.report_files import is_json_report

PYTHON = [sys.executable, "train.py"]
TOKEN = "hf_" + "a1B2" * 8


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture
def reduce(ddprepro, tmp_path):
    def run(files, *command, flags=(), env=None):
        project, out = tmp_path / "project", tmp_path / "case"
        write(project, files)
        result = ddprepro("reduce", "--out", out, "--json=-", *flags, "--", *command, cwd=project, env=env)
        if result.returncode != 2:
            result.report = json.loads(result.stdout)
            result.source, result.page = ((out / name).read_text() for name in ("broken.py", "README.md"))
            result.record = tomli.loads((out / "case.toml").read_text())
            result.verdict = lambda: cases_of(ddprepro("run", out, "--json=-"))["case"]["verdict"]
        return result

    return run


def test_a_hang_is_kept_in_the_same_calls_on_fewer_ranks(reduce):
    source = f"""{JOIN}from metrics import report
dist.barrier()
total = torch.ones(1) * 3
if rank == 0:
    report(total)
dist.barrier()
"""
    metrics = "import torch.distributed as dist\ndef report(value):\n    print(value)\n    dist.all_reduce(value)\n"
    result = reduce({"train.py": source, "metrics.py": metrics}, *TORCHRUN[:-1], "--nproc_per_node=3", "train.py")
    assert result.record["expect"] == [{"kind": "hang", "calls": ["all_reduce", "barrier"]}]
    assert (result.report["ranks"], result.report["fails_on_one_rank"]) == (2, False)
    assert result.source.count("dist.barrier()") == 1 and "def report(value):" in result.source
    assert "torchrun --nproc_per_node=2 broken.py" in result.page
    assert result.verdict() == "reproduced"


def test_a_silent_fault_in_an_endless_job_gets_generated_data(reduce, tmp_path):
    source = f"""{JOIN}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)
inputs = torch.tensor(eval(open("rows.txt").read()))
while True:
    model(inputs).sum().backward()
    optimizer.step()
"""
    result = reduce(
        {"train.py": source, "rows.txt": str([[0.5, 2.0]] * 40)}, *TORCHRUN, "train.py", flags=["--steps=5"]
    )
    assert result.record["expect"] == [{"kind": "finding", "rule": "hyperparameters_differ"}]
    assert "rows.txt" not in result.source and result.report["needs_files"] == []
    assert result.verdict() == "reproduced"


def test_a_script_that_is_run_twice_in_ipython_becomes_a_notebook_case(reduce):
    source = """\
import torch.multiprocessing as mp
def train(rank):
    print(rank)
if __name__ == "__main__":
    mp.spawn(train, nprocs=2)
"""
    files = {"train.py": source, "session.ipy": "x = 1\n%run train.py\n%run train.py\nraise SystemExit(1)"}
    result = reduce(files, sys.executable, "-m", "IPython", "session.ipy")
    assert (result.record["launcher"], result.record["cells"]) == ("notebook", ["%run {script}\n%run {script}"])
    assert "__spec__" in result.record["expect"][0]["message"]
    assert result.verdict() == "reproduced"


def test_modules_arguments_and_configuration_are_merged_into_one_script(reduce):
    main = """\
import argparse, json
from . import tables as t
from .shapes import SIZE as WIDTH
parser = argparse.ArgumentParser()
parser.add_argument("--config")
parser.add_argument("--offset", type=int, default=0)
args = parser.parse_args()
config = json.load(open(args.config))
SIZE = 3
if( config["table"]["enabled"] ):
\tt.look_up(SIZE + WIDTH + args.offset + config["table"]["key"])  # a comment
"""
    files = {
        "pkg/__init__.py": "",
        "pkg/train.py": b"\xef\xbb\xbf" + main.replace("\n", "\r\n").encode(),
        "pkg/shapes.py": "SIZE = 5\n",
        "pkg/tables.py": "# coding: latin-1\n# \xe9\ndef look_up(key):\n    return {}[key]\n".encode("latin-1"),
        "settings.json": json.dumps({"table": {"enabled": True, "key": 100}, "padding": "x" * 200}),
    }
    result = reduce(files, sys.executable, "-m", "pkg.train", "--config", "settings.json", "--offset", "20")
    assert result.report["files"] == ["broken.py"] and "args" not in result.record
    assert "import" not in result.source and "def look_up(key):" in result.source
    assert result.record["expect"] == [{"kind": "error", "type": "KeyError", "message": "128", "role": "launcher"}]
    assert result.verdict() == "reproduced"


def test_the_failure_does_not_slip_to_another_place_or_cause(reduce):
    source = """\
class Model:
    def generate(self):
        return 1
class Wrapper:
    def __init__(self, module):
        self.module = module
model = Wrapper(None)
model = Model()
model.generate()
first_call_is_over = True
model = Wrapper(model)
model.generate(first_call_is_over)
"""
    result = reduce({"train.py": source}, *PYTHON)
    assert "def generate(" in result.source
    assert "generate(first_call_is_over)  # AttributeError is raised here" in result.source


def test_a_message_with_a_slash_keeps_its_first_part_and_no_process_is_left(reduce):
    source = """\
import subprocess
subprocess.Popen(["sleep", "4242.5"])
for split in ("train", "val"):
    {"train/loss": 1}[split + "/loss"]
"""
    assert reduce({"train.py": source}, *PYTHON).record["expect"][0]["message"] == "'val/loss'"
    assert not [process for process in psutil.process_iter(["cmdline"]) if "4242.5" in (process.info["cmdline"] or ())]


def test_an_unused_parameter_is_not_replaced_by_one_that_a_deletion_leaves_unused(reduce):
    source = f"""{JOIN}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(2, 2)
        self.forgotten = torch.nn.Linear(2, 2)
        self.last = torch.nn.Linear(2, 2)
    def forward(self, x):
        x = self.first(x)
        return self.last(x)
model = torch.nn.parallel.DistributedDataParallel(Net())
for step in range(2):
    model(torch.ones(2)).sum().backward()
"""
    result = reduce({"train.py": source}, *TORCHRUN, "train.py")
    assert "self.forgotten" in result.source and result.source.count("Linear(") == 2


def test_the_case_holds_no_secret_home_path_or_host_name_and_names_what_it_needs(reduce, tmp_path):
    home, host = tmp_path / "someone", socket.gethostname()
    write(home, {"corpus/words.bin": "a word " * 30})
    source = f"""\
import json, os, packaging.version
password = "open-sesame-77"
key = json.load(open("account.json")).get("api_key")
assert packaging.version.Version("1") and os.environ["MY_TOKEN"] and os.environ["MODE"]
corpus = "{home}/corpus/words.bin"
raise ValueError(("```", password, key, "{TOKEN}", os.environ["MY_TOKEN"], "{host}", open(corpus, "rb").read(6)))
"""
    files = {"train.py": source, "account.json": '{"api_key": "not-for-a-forum"}', "notes.json": "{}"}
    result = reduce(files, *PYTHON, env={"HOME": str(home), "MY_TOKEN": "from-the-shell", "MODE": "1"})
    everything = "".join(path.read_text() for path in (tmp_path / "case").rglob("*") if path.is_file())
    for private in ("open-sesame", "not-for-a-forum", TOKEN, "from-the-shell", str(tmp_path), f'"{host}"', sys.prefix):
        assert private not in everything
    assert not any(path.is_symlink() or path.name == "notes.json" for path in (tmp_path / "case").rglob("*"))
    assert result.report["needs_files"] == ["home/corpus/words.bin"] and "`home/corpus/words.bin`" in result.page
    assert "````python" in result.page and "torch " in result.page
    assert result.verdict() == "skipped"


def test_a_failure_that_comes_and_goes_is_said_to(tmp_path):
    """The job fails in every second run. It counts its runs in a file, which is possible only without a sandbox."""
    source = f"""\
unused = 1
with open({str(tmp_path / "runs")!r}, "a") as runs:
    runs.write("x")
    assert runs.tell() % 2, "sometimes"
"""
    write(tmp_path, {"train.py": source})
    unconfined = [sys.executable, JOBS / "without_namespaces.py", "--no-seccomp", *CLI, "reduce", "--allow-unconfined"]
    result = subprocess.run([*unconfined, "--out=case", "--json=-", *PYTHON], cwd=tmp_path, capture_output=True)
    report = json.loads(result.stdout)
    assert report["intermittent"] and report["confirmed"] and b"run again" in result.stderr
    assert "comes and goes" in (tmp_path / "case" / "README.md").read_text()
    assert "unused" not in (tmp_path / "case" / "broken.py").read_text()


def test_when_the_budget_runs_out_the_best_result_is_still_confirmed(reduce, tmp_path):
    result = reduce({"train.py": "x = 1\n{}[0]\n"}, *PYTHON, flags=["--budget=0.1"])
    assert (result.returncode, result.report["ending"], result.report["confirmed"]) == (0, "budget", True)
    (tmp_path / "report.json").write_text(result.stdout)
    assert is_json_report(tmp_path / "report.json")  # so a later --json may replace it


def test_an_interrupt_leaves_the_best_result_so_far(ddprepro, tmp_path):
    slow = "".join(f"total = total + time.sleep(0.02).__sizeof__() * 0 + {number}\n" for number in range(40))
    write(tmp_path, {"train.py": f"import time\ndef never_called():\n    return 1\ntotal = 0\n{slow}{{}}[total]\n"})
    (tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with started([*CLI, "reduce", "--out", "case", "--json=-", *PYTHON], cwd=tmp_path, env=env) as process:
        while "Putting in" not in (line := process.stderr.readline()):
            assert line
        process.send_signal(signal.SIGINT)
        report = json.loads(process.stdout.read())
        assert process.wait() in (130, -signal.SIGINT)
    assert (report["ending"], report["confirmed"]) == ("interrupted", None)
    assert "never_called" not in (tmp_path / "case" / "broken.py").read_text()
    assert not any((tmp_path / "scratch").glob("ddp*"))
    assert cases_of(ddprepro("run", tmp_path / "case", "--json=-"))["case"]["verdict"] == "reproduced"


def test_the_api_prints_nothing_and_keeps_a_variable_that_the_failure_needs(tmp_path, capfd):
    write(tmp_path, {"run.sh": f"MODE=fast OTHER=1 {sys.executable} train.py"})
    write(tmp_path, {"train.py": "import os\nos._exit(len(os.popen('echo $MODE').read()))\n"})
    report = api.reduce(["sh", "run.sh"], out=tmp_path / "case", cwd=tmp_path)
    record = tomli.loads((tmp_path / "case" / "case.toml").read_text())
    assert isinstance(report, api.ReduceReport) and report.confirmed
    assert (record["env"], record["expect"]) == ({"MODE": "fast"}, [{"kind": "exit", "status": 5, "role": "launcher"}])
    assert capfd.readouterr() == ("", "")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([sys.executable, "fine.py"], "nothing to reduce"),
        (["sh", "-c", "echo no disk >&2; exit 3"], "no disk"),
        ([sys.executable, "-c", "1 / 0"], "any Python script or notebook of yours"),
        ([sys.executable, "bad.py"], "does not compile"),
        ([sys.executable, "absent.py"], "absent.py"),
    ],
)
def test_a_command_that_cannot_be_reduced_gets_a_clear_message(reduce, tmp_path, command, words):
    result = reduce({"fine.py": "x = 1", "bad.py": "def f(:"}, *command)
    assert result.returncode == 2 and words in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    assert not (tmp_path / "case").exists()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "true"], "--out"),
        (["--out", "new"], "a command"),
        (["--out", "used", "true"], "not an empty folder"),
        (["--out", "used/file/case", "true"], "cannot create"),
        (["--out", "new", "--budget", "0", "true"], "--budget"),
        (["--out", "new", "--steps", "0", "true"], "--steps"),
        (["--out", "new", "--ignore", "same_sample", "true"], "same_samples"),
        (["--out", "new", "train.py"], "python FILE"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(ddprepro, tmp_path, words, message):
    write(tmp_path, {"used/file": "mine"})
    assert_usage_error(ddprepro("reduce", *words, cwd=tmp_path), message)
    assert [path.name for path in tmp_path.rglob("*")] == ["used", "file"]
