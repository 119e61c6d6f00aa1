"""Tests that `check` does not change a command. Each job runs with and without it, and the results must be equal."""

import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import pytest
from builders import CLI, JOBS, can_run, started, wait_until

HEALTHY = JOBS / "healthy"
# This matches a notice or the summary. The summary comes last, except for the line "sent" of a process left running.
DDPREPRO_OUTPUT = re.compile(r"ddprepro: .*\n(  .*\n)*|\nddprepro check: ((?!sent\n).*\n)+")
EVERY_SIGNAL = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGCONT})
SLOW_LINK = "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 4mbit burst 32k latency 400ms"


@dataclass
class Scenario:
    """A job to run in both ways, and what is expected of it."""

    line: str  # a bash command, in which $CHECK expands to `ddprepro check ... --` or to nothing
    files: dict[str, str] = field(default_factory=dict)
    when_ready: Callable[[int], None] | None = None
    status: int = 0
    notice: str = ""  # a term that ddprepro must print
    left_running: int | None = None  # the number of processes that the report must list as left running
    needs: str = "true"  # a command that must succeed, or the test is skipped


def signal_process(*numbers):
    return lambda pid: [os.kill(pid, number) for number in numbers]


def signal_process_group(*numbers):
    return lambda pid: [os.killpg(pid, number) for number in numbers]


def signal_each_process(number):
    def send(pid):  # as Slurm and systemd do
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            os.kill(process.pid, number)

    return send


def suspend_and_resume(pid):
    os.killpg(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    os.killpg(pid, signal.SIGCONT)


def python(code):
    return f"$CHECK $PYTHON -c {shlex.quote(code)}"


def signalled_job(when_ready, save_seconds=0, notice=""):
    return Scenario(f"exec $CHECK $PYTHON $JOBS/signalled.py {save_seconds}", when_ready=when_ready, notice=notice)


def at_a_terminal(line, keys, **options):
    return Scenario(f"$PYTHON $JOBS/typist.py {shlex.quote(line)} {shlex.quote(keys)}", **options)


def blocked_job(reason, notice, before="", **options):
    """Return a healthy job whose ranks are blocked for long enough to look like a deadlock."""
    return Scenario(f"{before} $CHECK $PYTHON $JOBS/patient.py {reason}", notice=notice, **options)


IMPORTS = {"here.py": "print('here')", "src/lib.py": "print('lib')", "bin/job.py": "import here, lib, tqdm"}
IMPORTS["tqdm.py"] = "print('ahead of the installed one')"
INTERLEAVED_OUTPUT = "import os\nfor i in range(4000): os.write(1 + i % 2, b'%d\\n' % i)"
TRAINER = """\
import threading, time
import torch.distributed as dist
def send_later(seconds, flag, group):
    threading.Thread(target=lambda: (time.sleep(seconds), dist.send(flag, 0, group))).start()
"""
WITH_WORKERS = """\
import pathlib, signal, time, torch
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
for _ in torch.utils.data.DataLoader(range(10**7), num_workers=2, multiprocessing_context="fork"):
    pathlib.Path("ready").touch()
    if stop:
        time.sleep(1)
        pathlib.Path("checkpoint").write_text("saved")
        break
"""
AT_A_PROMPT = """\
import pathlib, time
try:
    pathlib.Path("ready").touch()
    time.sleep(600)
except KeyboardInterrupt:
    time.sleep(12)
print("carried on")
"""
CURSES = """\
import curses, pathlib
pathlib.Path("key").write_text(curses.wrapper(lambda screen: screen.addstr("ready") or screen.getkey()))
"""
PAGER = """\
import os, pathlib, termios, tty
keyboard = os.open(os.ttyname(2), os.O_RDONLY)  # as less does
modes = termios.tcgetattr(keyboard)
tty.setcbreak(keyboard)
print("ready", flush=True)
pathlib.Path("key").write_bytes(os.read(keyboard, 1))
termios.tcsetattr(keyboard, termios.TCSADRAIN, modes)
"""
SLEEP_WHEN_READY = "import pathlib, time; pathlib.Path('ready').touch(); time.sleep(600)"

SCENARIOS = {
    "every signal, to ddprepro": signalled_job(signal_process(*EVERY_SIGNAL)),
    "every signal, to the group": signalled_job(signal_process_group(*EVERY_SIGNAL)),
    "a signal to each process": signalled_job(signal_each_process(signal.SIGUSR1)),
    "suspended and resumed": signalled_job(suspend_and_resume),
    "a long save": signalled_job(signal_process(signal.SIGTERM), save_seconds=32, notice="kill -KILL"),
    "a command in its own process group": Scenario(
        "exec " + python("import os\nif os.getpgrp() != os.getpid(): os.setpgid(0, 0)\n" + SLEEP_WHEN_READY),
        when_ready=signal_process_group(signal.SIGUSR2),
        status=128 + signal.SIGUSR2,
    ),
    "DataLoader workers": Scenario(
        "exec " + python(WITH_WORKERS) + " 2>/dev/null", when_ready=signal_process(signal.SIGTERM)
    ),
    "Ctrl-C at a prompt": Scenario("exec " + python(AT_A_PROMPT), when_ready=signal_process_group(signal.SIGINT)),
    "ignored signals": Scenario("trap '' HUP INT; $CHECK grep -E 'Sig(Ign|Blk)' /proc/self/status"),
    "the command's exit status": Scenario(python("exit(99)"), status=99),
    "a background uploader": Scenario(
        "$CHECK sh -c '(until [ -e over ]; do sleep 0.1; done; echo sent >&2; echo > uploaded) &'; touch over",
        left_running=1,
    ),
    "an empty entry in PYTHONPATH": Scenario("PYTHONPATH=:src $CHECK $PYTHON bin/job.py", IMPORTS),
    "a relative entry after cd": Scenario("cd bin; PYTHONPATH=.:src $CHECK sh -c 'cd ..; $PYTHON bin/job.py'", IMPORTS),
    "a script that extends an unset PYTHONPATH": Scenario(
        "unset PYTHONPATH; $CHECK sh -c 'PYTHONPATH=$PYTHONPATH:src $PYTHON bin/job.py'", IMPORTS
    ),
    "the C locale": Scenario("env -i PATH=$PATH $CHECK env | grep -v -e ^DDPREPRO_ -e ^PYTHONPATH="),
    "descriptors": Scenario("$CHECK sh -c 'cat $0; echo three >&3; ls /proc/$$/fd' <(echo substituted) 3>three"),
    "closed streams": Scenario("$CHECK sh -c 'ls /proc/$$/fd' <&- 2>&-"),
    "no shebang": Scenario("chmod +x job; env $CHECK ./job 'a b'", {"job": 'echo "$1"'}),
    "both streams to a file": Scenario(python(INTERLEAVED_OUTPUT) + " >log 2>&1"),
    "both streams to a pipe": Scenario(python(INTERLEAVED_OUTPUT) + " 2>&1 | cat"),
    "both streams to a terminal": Scenario(
        "$PYTHON -c 'import pty, sys; pty.spawn(sys.argv[1:])' "
        f"env NO_COLOR=1 {python(INTERLEAVED_OUTPUT)} | grep '^[0-9]'"
    ),
    "a reader that closes the pipe": Scenario(
        "$CHECK yes 2>&1 | head -1; exit ${PIPESTATUS[0]}", status=128 + signal.SIGPIPE
    ),
    "introspection of wrapped functions": Scenario("$CHECK $PYTHON $JOBS/inspects.py"),
    "a slow link": blocked_job(
        "slow_link",
        "being transferred",
        before=f"""unshare -n sh -c '{SLOW_LINK} && exec "$@"' sh""",
        needs=f"unshare -n sh -c '{SLOW_LINK}'",
    ),
    "a peer outside the job": blocked_job("outside_peer", "not one of the ranks"),
    "a native handle that is not from a collective": blocked_job("native_handle", ""),
    "native code in a backward pass": blocked_job("native_backward", "unfinished on rank 0"),
    "a timer": blocked_job("timer", "rank 1 has another thread"),
    "an installed trainer's thread": blocked_job(
        "installed_thread",
        "rank 1 has another thread",
        before="PYTHONPATH=site-packages",
        files={"site-packages/trainer.py": TRAINER},
    ),
    "a timeout that is caught": blocked_job("caught_timeout", "its own timeout"),
    "exceptions from a signal handler": Scenario("$CHECK $PYTHON $JOBS/preempted.py"),
    "Ctrl-C in a shell's loop": at_a_terminal(
        "for i in 1 2; do $CHECK sh -c 'echo ready; exec sleep 20'; touch went_on; done",
        "\x03",
        status=128 + signal.SIGINT,
    ),
    "curses": at_a_terminal(python(CURSES) + " && stty -a | grep -o ' icanon' > modes", "k"),
    "a pager": at_a_terminal(python(PAGER) + " && stty -a | grep -o ' icanon' > modes", "q"),
}


def run(job, folder, checked):
    """Run a job. Return its output, status and files without ddprepro's own text, and also its raw stderr."""
    work = folder / "work"
    for name, text in {"empty": "", **job.files}.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)
    check = [*CLI, "check", "--job-status", "--json", str(folder / "report.json"), "--"] if checked else []
    variables = {"CHECK": " ".join(check), "PYTHON": sys.executable, "JOBS": str(HEALTHY), "GLOO_SOCKET_IFNAME": "lo"}
    command = ["env", "--default-signal", "bash", "-c", job.line]  # A background pytest ignores SIGINT.
    with started(command, cwd=work, env=os.environ | variables, start_new_session=True) as process:
        if job.when_ready:
            wait_until((work / "ready").exists)
            job.when_ready(process.pid)
            (work / "sent").touch()
        stdout, stderr = process.communicate(timeout=600)
    written = {
        path.name: DDPREPRO_OUTPUT.sub("", path.read_text())
        for path in work.iterdir()
        if path.is_file() and path.suffix != ".store"
    }
    status = process.returncode if process.returncode >= 0 else 128 - process.returncode
    return {
        "stdout": DDPREPRO_OUTPUT.sub("", stdout),
        "stderr": DDPREPRO_OUTPUT.sub("", stderr),
        "status": status,
        **written,
    }, stderr


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Start all selected jobs in parallel, because most of them only sleep."""
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(8) as pool:
        futures = {}
        for name in filter(lambda name: can_run(SCENARIOS[name].needs), chosen):
            plain, checked = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("checked")
            job = SCENARIOS[name]
            futures[name] = pool.submit(run, job, plain, False), pool.submit(run, job, checked, True), checked
        yield futures


@pytest.mark.parametrize("name", SCENARIOS)
def test_check_does_not_change_output_files_or_exit_status(runs, name):
    job = SCENARIOS[name]
    if name not in runs:
        pytest.skip(f"needs: {job.needs}")
    plain, checked, folder = runs[name]
    without, _ = plain.result()
    under_check, stderr = checked.result()
    assert without["status"] == job.status, without["stderr"]
    assert under_check == without
    assert job.notice in stderr
    report = json.loads((folder / "report.json").read_text())
    assert job.status or not report["findings"]
    if job.left_running is not None:
        assert len(report["left_running"]) == job.left_running
    if "patient.py" in job.line and job.notice:
        assert re.search(r"(?i)ddprepro: .*every rank .*\n  rank.* in \w+ at .*patient.py", stderr)
    if "thread" in job.notice or "not one of the ranks" in job.notice:
        assert "deadlock" in report["unchecked_rules"]
