"""Prints all that spawned children can tell about themselves, and their parent about them."""

import contextlib
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time

spawn = multiprocessing.get_context("spawn")
first_main = repr(sys.modules["__main__"]) if __name__ != "__main__" else ""


def describe(pipe, nested):
    files = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    facts = {
        "names": [__name__, first_main, sys.argv, multiprocessing.current_process().name],
        "parent": os.getppid() == multiprocessing.parent_process().pid,
        "group": os.getpgrp() == os.getpgid(os.getppid()),
        "leaks": [hasattr(json, "touched"), any(file.endswith("private") for file in files)],
        "variables": [os.environ.get(name) for name in ("MINE", "OMP_NUM_THREADS", "MASTER_ADDR")],
        "folder": os.path.basename(os.getcwd()),
        "limits": [os.umask(0o22), resource.getrlimit(resource.RLIMIT_NOFILE)],
        "signals": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "collects": gc.isenabled(),
    }
    json.touched = True
    pipe.send(("torch" in sys.modules, facts, ask() if nested else None))


def ask(nested=False):
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=describe, args=(theirs, nested))
    child.start()
    theirs.close()
    answer = ours.recv()
    child.join(timeout=60)  # with a time-out, it waits on the sentinel
    assert child.exitcode == 0
    return answer


def end(how, pipe):
    pipe.close()
    if how == "exits":
        sys.exit(7)
    if how == "raises":
        raise ValueError(how)
    if how == "aborts":
        os.abort()
    time.sleep(600)


def ending(how):
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=end, args=(how, theirs))
    child.start()
    theirs.close()
    with contextlib.suppress(EOFError):  # which comes only if no other process holds the child's end
        ours.recv()
    if how in ("terminated", "killed"):
        os.kill(child.pid, signal.SIGTERM if how == "terminated" else signal.SIGKILL)
    child.join()
    return child.exitcode


if __name__ == "__main__":
    json.touched = True
    threading.Thread(target=print, kwargs={"end": ""}).start()  # glibc then changes two signals of its own
    os.mkdir("below")
    os.chdir("below")
    os.environ["MINE"] = "set late"
    del os.environ["MASTER_ADDR"]
    with open("private", "w"):
        answers = {"plain": ask(nested=True)}
    answers["grandchild"] = answers["plain"][2]
    endings = {how: ending(how) for how in ("exits", "raises", "aborts", "terminated", "killed")}

    os.environ["OMP_NUM_THREADS"] = "2"
    answers["threads"] = ask()
    os.environ["OMP_NUM_THREADS"] = "1"
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    answers["ignoring"] = ask()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    umask = os.umask(0o137)
    answers["umask"] = ask()
    os.umask(umask)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    answers["limited"] = ask()

    seen = {name: answer[1] for name, answer in answers.items()} | {"endings": endings}
    print(json.dumps({"has_torch": {name: answer[0] for name, answer in answers.items()}, "seen": seen}))
