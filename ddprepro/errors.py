"""The errors that end a command with a message instead of a traceback."""

import contextlib
import difflib
import errno
import math
import os
import sys
from collections.abc import Iterable, Iterator


class UsageError(Exception):
    """The request cannot be carried out as it was given. The command prints one line and exits with status 2."""


class Interrupted(BaseException):
    """Ctrl-C or a signal stopped the work. The command exits with status 130."""


class NodeLost(Exception):
    """Another node of the run never connected, or was disconnected. The command exits with status 1."""


def _has_working_folder() -> bool:
    with contextlib.suppress(FileNotFoundError):
        return bool(os.getcwd())
    return False


def describe_os_error(error: OSError, with_path: bool = True) -> str:
    """Return the cause of an OSError as text for a one-line usage error."""
    if error.errno == errno.ENOENT and not os.path.isabs(str(error.filename)) and not _has_working_folder():
        return "the working folder has been deleted; change to another folder"
    cause = error.strerror or str(error)
    return f"cannot use {error.filename}: {cause}" if error.filename and with_path else cause


@contextlib.contextmanager
def system_errors_as_usage_errors() -> Iterator[None]:
    """Turn an error of the operating system, such as a bad path or a full disk, into a UsageError with its cause."""
    try:
        yield
    except OSError as error:
        if not error.errno:  # Python code raised it, such as a signal handler that raises TimeoutError
            raise
        raise UsageError(describe_os_error(error)) from None
    except RuntimeError as error:
        # Before Python 3.13, Path.resolve raises this for a loop of symbolic links.
        if isinstance(error.__context__, OSError) and error.__context__.errno == errno.ELOOP:
            raise UsageError(describe_os_error(error.__context__)) from None
        raise


def require_linux() -> None:
    """Raise UsageError outside Linux. Call this before importing any module that runs scripts."""
    if sys.platform != "linux":
        raise UsageError("this command needs Linux or WSL; list, explain, diagnose, merge and check --from do not")


def check_seconds(flag: str, seconds: float | None) -> None:
    """Raise UsageError if an option has a duration that is not a positive, finite number."""
    if seconds is not None and not (math.isfinite(seconds) and seconds > 0):
        raise UsageError(f"{flag} must be a number of seconds above 0, not {seconds:g}")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" for the choice that is most like a word, or "" if no choice is similar."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1) or [name for name in names if word and word in name]
    return f"; did you mean '{nearest[0]}'?" if nearest else ""
