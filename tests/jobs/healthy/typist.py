"""Runs a line of bash at a terminal, and types the given keys once the terminal shows "ready"."""

import contextlib
import os
import pty
import sys

pid, terminal = pty.fork()
if not pid:
    os.execvpe("bash", ["bash", "-c", sys.argv[1]], os.environ | {"TERM": "xterm"})
shown = b""
while b"ready" not in shown:
    shown += os.read(terminal, 1024)
os.write(terminal, sys.argv[2].encode())
with contextlib.suppress(OSError):
    while os.read(terminal, 1024):
        pass
status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
sys.exit(status if status >= 0 else 128 - status)
