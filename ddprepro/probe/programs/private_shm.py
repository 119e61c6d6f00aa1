"""What `unshare -rm` and `mount -t tmpfs` do for a cold start, in a process that is already running."""

import ctypes
import os
from pathlib import Path

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"cannot mount a private /dev/shm: {os.strerror(ctypes.get_errno())}")


def enter(size: str) -> None:
    """The process must have one thread, as a fresh fork does."""
    libc = ctypes.CDLL(None, use_errno=True)
    identity = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    # Mounts made under a new user namespace never propagate back to the host's (mount_namespaces(7)).
    _check(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    for name, text in identity.items():
        Path("/proc/self", name).write_text(text)
    _check(libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), f"size={size}".encode()))
