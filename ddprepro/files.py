"""Helpers that read a file with a size limit, create private files, and replace a file atomically."""

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import Any

from ddprepro.errors import UsageError

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


def read_limited(path: Path, megabytes: int) -> bytes:
    """Return the file's bytes. Raise UsageError if it is over the limit, or is an endless device like /dev/zero."""
    limit = megabytes * 10**6
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= limit and len(data := file.read(limit + 1)) <= limit:
            return data
    raise UsageError(f"{path} is over the limit of {megabytes} MB")


def open_private(path: str, flags: int) -> int:
    """Open a file so that, if it is new, only its owner can read it. Pass this as the `opener` of `open`."""
    return os.open(path, flags, PRIVATE_FILE)


def _copy_permissions(old: os.stat_result, new: Path) -> None:
    if hasattr(os, "chown"):
        for owner in (old.st_uid, -1):  # only root may keep another user as the owner
            with contextlib.suppress(OSError):  # in a container, the owner may also be unknown
                os.chown(new, owner, old.st_gid)
                break
    new.chmod(stat.S_IMODE(old.st_mode))


def replace_file(path: Path, text: str, private: bool = False) -> None:
    """Write a file atomically. An existing file keeps its mode. With `private`, only its owner can read a new file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    temporary = path.with_name(f".ddprepro-{os.urandom(4).hex()}")
    try:
        with open(temporary, "x", encoding="utf-8", opener=open_private if private or old else None) as file:
            file.write(text)
        if old:
            _copy_permissions(old, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def as_json(data: Any) -> str:
    return json.dumps(data, indent=2) + "\n"
