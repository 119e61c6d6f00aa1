"""Manages the folder that holds the stdout and stderr of scripts."""

import contextlib
import secrets
import tempfile
import time
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.files import PRIVATE_FOLDER
from ddprepro.process.cache_folder import cache_folder
from ddprepro.reproduce.script_output import log_files


class LogFolder(contextlib.AbstractContextManager["LogFolder"]):
    """The logs of one run. Without --log-dir, only the logs of unexpected results are kept."""

    def __init__(self, requested: Path | None, private: bool = False) -> None:
        """Create the folder. Only its owner can read it if `private` is set or no --log-dir was requested."""
        self.keeps_all = requested is not None
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.path = (requested or cache_folder() / "logs").resolve() / name
        try:
            self.path.mkdir(PRIVATE_FOLDER if private or not requested else 0o777, parents=True)
        except OSError as error:
            if requested:
                raise UsageError(f"cannot write to --log-dir {requested}: {error.strerror}") from None
            self.path = Path(tempfile.mkdtemp(prefix="ddprepro-logs-"))  # the home folder may be read-only

    def keep_or_delete(self, stem: Path, keep: bool) -> list[str]:
        """Delete the logs of one run of a script, unless they are to be kept. Return the paths that remain."""
        files = [file for file in log_files(stem) if file.exists()]
        if keep or self.keeps_all:
            return [str(file) for file in files]
        for file in files:
            file.unlink()
        return []

    def __exit__(self, *_: object) -> None:
        for folder in [*sorted(self.path.glob("**/"), reverse=True), self.path]:
            with contextlib.suppress(OSError):  # rmdir removes only empty folders
                folder.rmdir()
