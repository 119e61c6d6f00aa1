"""Gives a running process its own /dev/shm of a chosen size.

A warm start needs this. A cold start gets the same effect from `unshare -rm` and `mount -t tmpfs`.
"""

import ctypes
import os
from pathlib import Path

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000


def _raise_on_error(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"cannot mount a private /dev/shm: {os.strerror(ctypes.get_errno())}")


def mount(size: str) -> None:
    """Mount a private tmpfs at /dev/shm. The process must have only one thread, as it does just after a fork.

    Mounts that are made under a new user namespace never propagate back to the host (see mount_namespaces(7)).
    """
    libc = ctypes.CDLL(None, use_errno=True)
    id_mappings = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    _raise_on_error(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    for name, text in id_mappings.items():
        Path("/proc/self", name).write_text(text)
    _raise_on_error(libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), f"size={size}".encode()))
