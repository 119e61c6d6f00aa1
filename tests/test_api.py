"""ddprepro.api returns typed results, prints nothing, and leaves the caller's process as it was."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from builders import ROOT, started, wait_until

from ddprepro import api


@pytest.fixture(autouse=True)
def leaves_no_trace(capfd):
    """Assert that a test prints nothing and leaves the process as it was. pytest-timeout uses SIGALRM."""

    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGALRM}]
        descriptors = psutil.Process().num_fds()
        return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), dict(os.environ), os.getcwd(), descriptors

    before = state()
    threads = threading.active_count()
    yield
    assert capfd.readouterr() == ("", "")
    before[2]["PYTEST_CURRENT_TEST"] = os.environ["PYTEST_CURRENT_TEST"]
    assert (state(), threading.active_count()) == (before, threads)


def test_run():
    finished = []

    class CaseCollector(api.Listener):
        def case(self, case):
            finished.append(case.id)

    report = api.run("ddp_attribute", device="cpu", listener=CaseCollector())
    assert isinstance(report, api.RunReport)
    assert (report.failed, report.cases[0].verdict, finished) == (False, "reproduced", ["ddp_attribute"])


@pytest.mark.quick
def test_check(tmp_path):
    (tmp_path / "job").write_text(f"#!{sys.executable}\nimport os\nprint('hidden')\nraise KeyError(os.environ['KEY'])")
    (tmp_path / "job").chmod(0o755)
    report = api.check(["./job"], cwd=tmp_path, env={"KEY": "mine"})
    assert isinstance(report, api.CheckReport) and isinstance(report.findings[0], api.Finding)
    assert (report.failed, report.job_status, report.findings[0].location) == (True, 1, "./job:4")
    assert "KeyError: 'mine'" in report.stderr


@pytest.mark.quick
def test_checks_in_different_threads_are_independent():
    with ThreadPoolExecutor(3) as pool:
        reports = pool.map(api.check, [["sh", "-c", f"exit {status}"] for status in range(3)])
        assert [report.returncode for report in reports] == [0, 1, 2]


@pytest.mark.quick
def test_output_is_shown_when_asked_for(capfd):
    assert not api.check(["sh", "-c", "echo out; echo err >&2"], output="shown").failed
    assert capfd.readouterr() == ("out\n", "err\n")


@pytest.mark.quick
def test_ctrl_c_in_the_caller_lets_the_job_clean_up_and_leaves_no_process(tmp_path):
    line = "trap 'echo > saved; exit' TERM; sleep 600 & echo $! > pid; touch ready; wait"
    code = "import signal; signal.signal(2, signal.default_int_handler)\n"
    code += f"from ddprepro import api; api.check(['sh', '-c', {line!r}])"
    with started([sys.executable, "-c", code], cwd=tmp_path) as caller:
        wait_until((tmp_path / "ready").exists)
        caller.send_signal(signal.SIGINT)
        assert caller.communicate()[1].endswith("KeyboardInterrupt\n")
    assert (tmp_path / "saved").exists()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.quick
def test_diagnose():
    log = ROOT / "tests" / "stored" / "1" / "diagnose.log"
    for diagnosis in (api.diagnose(log), api.diagnose([str(log)]), api.diagnose(text=log.read_text())):
        assert isinstance(diagnosis, api.Diagnosis)
        assert diagnosis.matches[0].case.id == "ddp_attribute"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: api.run([]), "no case"),
        (lambda: api.run("spectral_norm", device="gpu"), "--device.*gpu"),
        (lambda: api.check("python train.py"), "a list of words"),
        (lambda: api.check(["true"], on_deadlock="stop"), "end.*report"),
        (lambda: api.check(["true"], cwd="nowhere"), "nowhere"),
        (lambda: api.check(["true"], env={"RANK": 0}), "must be strings"),
        (lambda: api.check(["true"], steps=2.5), "whole number"),
        (lambda: api.check_recordings([]), "recording"),
        (lambda: api.diagnose(), "exactly one"),
        (lambda: api.diagnose("Traceback:\nKeyError"), "text="),
        (lambda: api.run(7), "cases must be"),
        (lambda: api.run("spectral_norm", gpus="2"), "gpus must be a whole number"),
        (lambda: api.run("spectral_norm", torch=2.4), "torch must be a string"),
        (lambda: api.run("spectral_norm", listener=print), "listener must be"),
        (lambda: api.check_recordings([None]), "folders must be"),
        (lambda: api.attach("12"), "pid must be a whole number"),
        (lambda: api.diagnose(text=b"KeyError"), "text must be a string"),
        (lambda: api.diagnose("a\0b"), "logs must be"),
        (lambda: api.diagnose(text="KeyError", cases_dir="x" * 300), "too long"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(api.UsageError, match=words):
        call()


@pytest.mark.quick
@pytest.mark.parametrize(
    "wrong",
    [{"timeout": "5"}, {"steps": True}, {"strict": "no"}, {"notify": 1}, {"ignore": 1}, {"env": []}, {"record": 1}],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_type_is_refused_before_the_command_starts(tmp_path, wrong):
    with pytest.raises(api.UsageError, match=f"^{next(iter(wrong))} must be"):
        api.check(["touch", tmp_path / "started"], **wrong)
    assert not (tmp_path / "started").exists()


@pytest.mark.quick
def test_names_may_come_from_a_generator():
    assert api.diagnose((ROOT / "tests" / "stored" / "1").glob("*.log")).matches
