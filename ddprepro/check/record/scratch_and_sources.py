"""The files that `check` reads while a job runs: the probe's data in the scratch folder, and the user's source."""

import contextlib
import errno
import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.errors import UsageError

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


class JobFiles:
    """The scratch folder of one job, and the folder `base`, to which the names of its source files are relative."""

    def __init__(self, scratch: Path, base: Path) -> None:
        self.scratch, self.base = scratch, base
        self.control_flow_of = functools.lru_cache(4096)(functools.partial(read_control_flow, base=base))

    def remove_old_stack_snapshots(self) -> None:
        """Remove outdated snapshots, because a command may start any number of ranks and workers, one after another."""
        for path in (*self.scratch.glob("*.stack"), *self.scratch.glob("*.worker")):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _MAX_SNAPSHOT_AGE_SECONDS:
                    path.unlink()

    def marked_pids(self, mark: str) -> set[int]:
        """Return the ids of the processes that have created the marker file PID.MARK."""
        with contextlib.suppress(OSError):
            return {int(path.stem) for path in self.scratch.glob(f"*.{mark}")}
        return set()

    def why_evidence_was_lost(self) -> str | None:
        """Return a clause that says why the probe could not write all of its data, or None if it could."""
        if (self.scratch / "intact").exists():
            return None
        disk = self.scratch.parent
        code = next((int(path.suffix[1:]) for path in self.scratch.glob("lost.*")), None)
        if code is None:
            return f"the scratch folder in {disk} was removed; set TMPDIR to a folder that is not cleaned up"
        if code in (errno.ENOSPC, errno.EDQUOT):
            return f"the scratch disk, {disk}, was full ({os.strerror(code)}); set TMPDIR to a disk with space"
        if code:
            return f"the probe could not write in {disk} ({os.strerror(code)})"
        return "the probe's logs reached their size limit"
