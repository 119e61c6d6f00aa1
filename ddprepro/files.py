"""Reading a file up to a limit, and replacing a file atomically."""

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
    """Return the file's bytes. Raise UsageError if it is larger than the limit, as a device without an end is."""
    limit = megabytes * 10**6
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= limit and len(data := file.read(limit + 1)) <= limit:
            return data
    raise UsageError(f"{path} is over the limit of {megabytes} MB")


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates a file which only its owner can read."""
    return os.open(path, flags, PRIVATE_FILE)


def _copy_permissions(old: os.stat_result, new: Path) -> None:
    if hasattr(os, "chown"):
        for owner in (old.st_uid, -1):  # only root may keep another user as the owner
            with contextlib.suppress(OSError):  # in a container, the owner may also be unknown
                os.chown(new, owner, old.st_gid)
                break
    new.chmod(stat.S_IMODE(old.st_mode))


def replace_file(path: Path, text: str, private: bool = False) -> None:
    """Write the whole text or nothing. A file that exists keeps its mode; `private` sets the mode of a new file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    draft = path.with_name(f".ddprepro-{os.urandom(4).hex()}")
    try:
        with open(draft, "x", encoding="utf-8", opener=open_private if private or old else None) as file:
            file.write(text)
        if old:
            _copy_permissions(old, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def as_json(data: Any) -> str:
    return json.dumps(data, indent=2) + "\n"
