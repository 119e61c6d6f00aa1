"""Where scripts' output is kept."""

import contextlib
import secrets
import tempfile
import time
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.files import PRIVATE_FOLDER
from ddprepro.process.cache import cache_folder
from ddprepro.reproduce.output import log_files


class LogFolder:
    """One run's logs. Without --log-dir, only those that explain a surprise are kept."""

    def __init__(self, requested: Path | None, private: bool = False) -> None:
        """The folder is `private` in any case if the user did not ask for it."""
        self.keeps_all = requested is not None
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.path = (requested or cache_folder() / "logs").resolve() / name
        try:
            self.path.mkdir(PRIVATE_FOLDER if private or not requested else 0o777, parents=True)
        except OSError as error:
            if requested:
                raise UsageError(f"cannot write to --log-dir {requested}: {error.strerror}") from None
            self.path = Path(tempfile.mkdtemp(prefix="ddprepro-logs-"))  # a home that is read-only

    def settle(self, stem: Path, wanted: bool) -> list[str]:
        """The files of one attempt that are kept."""
        files = [file for file in log_files(stem) if file.exists()]
        if wanted or self.keeps_all:
            return [str(file) for file in files]
        for file in files:
            file.unlink()
        return []

    def __enter__(self) -> "LogFolder":
        return self

    def __exit__(self, *_: object) -> None:
        for folder in [*sorted(self.path.glob("**/"), reverse=True), self.path]:
            with contextlib.suppress(OSError):  # only the empty ones go
                folder.rmdir()
