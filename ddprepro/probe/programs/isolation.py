"""Keeps a sandboxed process from the network, and from the other processes of the machine."""

import contextlib
import fcntl
import os
import socket
import struct
from pathlib import Path

from .system_calls import call

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446  # the same numbers on x86-64 and ARM64
_LANDLOCK_SCOPE_SIGNAL = 0x2


def enter_private_network() -> None:
    """Move this process into a network namespace that has only a loopback interface. Raise OSError if that fails."""
    call("unshare", _CLONE_NEWNET)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def protect_other_processes() -> None:
    """Let this process signal only its descendants, and make the kernel kill it first if memory runs out.

    Landlock can limit signals from Linux 6.12. An earlier kernel refuses the call, and signals are then not limited.
    """
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(OSError):
        attributes = struct.pack("QQQ", 0, 0, _LANDLOCK_SCOPE_SIGNAL)
        ruleset = call("syscall", _LANDLOCK_CREATE_RULESET, attributes, len(attributes), 0)
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
