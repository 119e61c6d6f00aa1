"""Notes each signal that it and its worker get. Once `sent` exists, it saves for as many seconds as its argument."""

import os
import signal
import sys
import time
from pathlib import Path

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
worker = os.fork()
if worker:
    Path("ready").touch()
received = []
while (info := signal.sigtimedwait(CATCHABLE, 2)) or not Path("sent").exists():
    received += [info.si_signo] if info else []
if worker:
    os.wait()
    time.sleep(float(sys.argv[1]))
Path("checkpoint" if worker else "worker").write_text(str(sorted(received)))
