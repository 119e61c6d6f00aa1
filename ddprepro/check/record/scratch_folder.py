"""The folder in which the probe writes during a check."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.probe.protocol import LIMIT_MARK

_SECONDS_TO_KEEP_A_STACK = 30.0


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix="ddp", ignore_cleanup_errors=True)
        Path(folder.name, "intact").touch()  # the probe renames it when it cannot write
    except OSError as error:
        raise UsageError(f"cannot make a scratch folder ({error.strerror}); set TMPDIR to a disk with room") from None
    with folder as name:
        yield Path(name).absolute()


def remove_old_stacks(folder: Path) -> None:
    """A command may start any number of ranks and workers, one after another."""
    for path in (*folder.glob("*.stack"), *folder.glob("*.worker")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _SECONDS_TO_KEEP_A_STACK:
                path.unlink()


def marked_processes(folder: Path, mark: str) -> set[int]:
    with contextlib.suppress(OSError):
        return {int(path.stem) for path in folder.glob(f"*.{mark}")}
    return set()


def has_reached_its_steps(folder: Path) -> bool:
    return bool(marked_processes(folder, LIMIT_MARK))


def why_evidence_was_lost(folder: Path) -> str | None:
    if (folder / "intact").exists():
        return None
    number = next((int(path.suffix[1:]) for path in folder.glob("lost.*")), None)
    if number is None:
        return f"the scratch folder in {folder.parent} was removed; set TMPDIR to a place that nothing clears"
    if number in (errno.ENOSPC, errno.EDQUOT):
        return f"the scratch disk, {folder.parent}, was full ({os.strerror(number)}); set TMPDIR to one with room"
    if number:
        return f"the probe could not write in {folder.parent} ({os.strerror(number)})"
    return "the probe's logs reached their size limit"
