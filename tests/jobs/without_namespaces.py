"""Runs a command as a container does that allows no namespaces: a seccomp filter makes `unshare` fail.

With --no-seccomp as its first argument, the command cannot add a seccomp filter of its own either.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE, SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}[platform.machine()]
refused = [UNSHARE]
if sys.argv[1] == "--no-seccomp":
    refused.append(SECCOMP)
    del sys.argv[1]
refusals = [step for number in refused for step in ((0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM))]
program = [(0x20, 0, 0, 0), *refusals, (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
os.execvp(sys.argv[1], sys.argv[1:])
