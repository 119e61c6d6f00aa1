"""A command behaves under `check` as it does without it: each job runs both ways, and must leave the same behind."""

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
OUR_WORDS = re.compile(r"ddprepro: .*\n(  .*\n)*|\nddprepro check: (.*\n)*?((Checked|Not checked): .*\n)+")
EVERY_SIGNAL = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGCONT})
SLOW_LINK = "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 4mbit burst 32k latency 400ms"


@dataclass
class Job:
    line: str  # for bash. $CHECK is ddprepro's part of the command, or nothing
    files: dict[str, str] = field(default_factory=dict)
    when_ready: Callable[[int], None] | None = None
    status: int = 0
    said: str = ""  # by ddprepro
    needs: str = "true"


def to_it(*numbers):
    return lambda pid: [os.kill(pid, number) for number in numbers]


def to_its_group(*numbers):
    return lambda pid: [os.killpg(pid, number) for number in numbers]


def to_each_process(number):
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


def signalled(when_ready, saving=0, said=""):
    return Job(f"exec $CHECK $PYTHON $JOBS/signalled.py {saving}", when_ready=when_ready, said=said)


def at_a_terminal(line, keys, **others):
    return Job(f"$PYTHON $JOBS/typist.py {shlex.quote(line)} {shlex.quote(keys)}", **others)


def patient(why, said, before="", **others):
    return Job(f"{before} $CHECK $PYTHON $JOBS/patient.py {why}", said=said, **others)


IMPORTS = {"here.py": "print('here')", "src/lib.py": "print('lib')", "bin/job.py": "import here, lib, tqdm"}
IMPORTS["tqdm.py"] = "print('ahead of the installed one')"
ALTERNATES = "import os\nfor i in range(4000): os.write(1 + i % 2, b'%d\\n' % i)"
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
WAITS = "import pathlib, time; pathlib.Path('ready').touch(); time.sleep(600)"

TABLE = {
    "every signal, to ddprepro": signalled(to_it(*EVERY_SIGNAL)),
    "every signal, to the group": signalled(to_its_group(*EVERY_SIGNAL)),
    "a signal to each process": signalled(to_each_process(signal.SIGUSR1)),
    "suspended and resumed": signalled(suspend_and_resume),
    "a long save": signalled(to_it(signal.SIGTERM), saving=32, said="to force an end: kill -KILL"),
    "a command in a group of its own": Job(
        "exec " + python("import os\nif os.getpgrp() != os.getpid(): os.setpgid(0, 0)\n" + WAITS),
        when_ready=to_its_group(signal.SIGUSR2),
        status=128 + signal.SIGUSR2,
    ),
    "DataLoader workers": Job("exec " + python(WITH_WORKERS) + " 2>/dev/null", when_ready=to_it(signal.SIGTERM)),
    "Ctrl-C at a prompt": Job("exec " + python(AT_A_PROMPT), when_ready=to_its_group(signal.SIGINT)),
    "ignored signals": Job("trap '' HUP INT; $CHECK grep -E 'Sig(Ign|Blk)' /proc/self/status"),
    "its own status": Job(python("exit(99)"), status=99),
    "an uploader": Job(
        "$CHECK sh -c '(until [ -e over ]; do sleep 0.1; done; echo sent >&2; echo > uploaded) &'; touch over",
        said="Left running: process",
    ),
    "an empty entry in PYTHONPATH": Job("PYTHONPATH=:src $CHECK $PYTHON bin/job.py", IMPORTS),
    "a relative entry after cd": Job("cd bin; PYTHONPATH=.:src $CHECK sh -c 'cd ..; $PYTHON bin/job.py'", IMPORTS),
    "a script that extends an unset PYTHONPATH": Job(
        "unset PYTHONPATH; $CHECK sh -c 'PYTHONPATH=$PYTHONPATH:src $PYTHON bin/job.py'", IMPORTS
    ),
    "the C locale": Job("env -i PATH=$PATH $CHECK env | grep -v -e ^DDPREPRO_ -e ^PYTHONPATH="),
    "descriptors": Job("$CHECK sh -c 'cat $0; echo three >&3; ls /proc/$$/fd' <(echo substituted) 3>three"),
    "closed streams": Job("$CHECK sh -c 'ls /proc/$$/fd' <&- 2>&-"),
    "no shebang": Job("chmod +x job; env $CHECK ./job 'a b'", {"job": 'echo "$1"'}),
    "both streams to a file": Job(python(ALTERNATES) + " >log 2>&1"),
    "both streams to a pipe": Job(python(ALTERNATES) + " 2>&1 | cat"),
    "both streams to a terminal": Job(
        f"$PYTHON -c 'import pty, sys; pty.spawn(sys.argv[1:])' env NO_COLOR=1 {python(ALTERNATES)} | grep '^[0-9]'"
    ),
    "a reader that leaves": Job("$CHECK yes 2>&1 | head -1; exit ${PIPESTATUS[0]}", status=128 + signal.SIGPIPE),
    "wrappers": Job("$CHECK $PYTHON $JOBS/inspects.py"),
    "a slow link": patient(
        "slow_link",
        "bytes are moving",
        before=f"""unshare -n sh -c '{SLOW_LINK} && exec "$@"' sh""",
        needs=f"unshare -n sh -c '{SLOW_LINK}'",
    ),
    "a peer outside the job": patient("outside_peer", "not one of the ranks"),
    "a native handle that is no collective's": patient("native_handle", ""),
    "native code in a backward pass": patient("native_backward", "no collective is known to be unfinished on rank 0"),
    "a timer": patient("timer", "rank 1 has another thread"),
    "an installed trainer's thread": patient(
        "installed_thread",
        "rank 1 has another thread",
        before="PYTHONPATH=site-packages",
        files={"site-packages/trainer.py": TRAINER},
    ),
    "a time-out that is caught": patient("caught_timeout", "a time-out of its own"),
    "a handler's exceptions": Job("$CHECK $PYTHON $JOBS/preempted.py"),
    "Ctrl-C in a shell's loop": at_a_terminal(
        "for i in 1 2; do $CHECK sh -c 'echo ready; exec sleep 20'; touch went_on; done",
        "\x03",
        status=128 + signal.SIGINT,
    ),
    "curses": at_a_terminal(python(CURSES) + " && stty -a | grep -o ' icanon' > modes", "k"),
    "a pager": at_a_terminal(python(PAGER) + " && stty -a | grep -o ' icanon' > modes", "q"),
}


def run(job, folder, checked):
    work = folder / "work"
    for name, text in {"empty": "", **job.files}.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)
    check = [*CLI, "check", "--job-status", "--json", str(folder / "report.json"), "--"] if checked else []
    variables = {"CHECK": " ".join(check), "PYTHON": sys.executable, "JOBS": str(HEALTHY), "GLOO_SOCKET_IFNAME": "lo"}
    command = ["env", "--default-signal", "bash", "-c", job.line]  # a test run in the background ignores SIGINT
    with started(command, cwd=work, env=os.environ | variables, start_new_session=True) as process:
        if job.when_ready:
            wait_until((work / "ready").exists)
            job.when_ready(process.pid)
            (work / "sent").touch()
        stdout, stderr = process.communicate(timeout=600)
    written = {
        path.name: OUR_WORDS.sub("", path.read_text())
        for path in work.iterdir()
        if path.is_file() and path.suffix != ".store"
    }
    status = process.returncode if process.returncode >= 0 else 128 - process.returncode
    return {
        "stdout": OUR_WORDS.sub("", stdout),
        "stderr": OUR_WORDS.sub("", stderr),
        "status": status,
        **written,
    }, stderr


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Most of these jobs sleep, so the selected ones run side by side."""
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(8) as pool:
        found = {}
        for name in filter(lambda name: can_run(TABLE[name].needs), chosen):
            plain, checked = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("checked")
            job = TABLE[name]
            found[name] = pool.submit(run, job, plain, False), pool.submit(run, job, checked, True), checked
        yield found


@pytest.mark.parametrize("name", TABLE)
def test_a_job_prints_writes_and_returns_the_same(runs, name):
    job = TABLE[name]
    if name not in runs:
        pytest.skip(f"needs: {job.needs}")
    plain, checked, folder = runs[name]
    (without, _), (under_check, said) = plain.result(), checked.result()
    assert without["status"] == job.status, without["stderr"]
    assert under_check == without
    assert job.said in said
    report = json.loads((folder / "report.json").read_text())
    assert job.status or not report["findings"]
    if "patient.py" in job.line and job.said:
        assert re.search(r"ddprepro: every rank .*\n  rank.* in \w+ at .*patient.py", said)
    if "thread" in job.said or "not one of the ranks" in job.said:
        assert not any(line.startswith("deadlock") for line in report["checked"])
