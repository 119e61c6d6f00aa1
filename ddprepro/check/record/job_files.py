"""The temporary folder in which the probe writes its data during `check`."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.probe.protocol import LIMIT_MARK

_MAX_SNAPSHOT_AGE_SECONDS = 30.0


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Create the scratch folder, and remove it when the block exits."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="ddp", ignore_cleanup_errors=True)
        Path(folder.name, "intact").touch()  # The probe renames this file to lost.ERRNO when it cannot write.
    except OSError as error:
        raise UsageError(f"cannot create a scratch folder ({error.strerror}); set TMPDIR to another disk") from None
    with folder as name:
        yield Path(name).absolute()


def remove_old_stack_snapshots(folder: Path) -> None:
    """Remove outdated snapshots, because a command may start any number of ranks and workers, one after another."""
    for path in (*folder.glob("*.stack"), *folder.glob("*.worker")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _MAX_SNAPSHOT_AGE_SECONDS:
                path.unlink()


def marked_processes(folder: Path, mark: str) -> set[int]:
    """Return the ids of the processes that have created the marker file PID.MARK."""
    with contextlib.suppress(OSError):
        return {int(path.stem) for path in folder.glob(f"*.{mark}")}
    return set()


def has_reached_step_limit(folder: Path) -> bool:
    return bool(marked_processes(folder, LIMIT_MARK))


def why_evidence_was_lost(folder: Path) -> str | None:
    """Return a clause that says why the probe could not write all of its data, or None if it could."""
    if (folder / "intact").exists():
        return None
    code = next((int(path.suffix[1:]) for path in folder.glob("lost.*")), None)
    if code is None:
        return f"the scratch folder in {folder.parent} was removed; set TMPDIR to a folder that is not cleaned up"
    if code in (errno.ENOSPC, errno.EDQUOT):
        return f"the scratch disk, {folder.parent}, was full ({os.strerror(code)}); set TMPDIR to a disk with space"
    if code:
        return f"the probe could not write in {folder.parent} ({os.strerror(code)})"
    return "the probe's logs reached their size limit"
