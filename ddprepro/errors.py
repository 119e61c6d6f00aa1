"""The errors that end a command with a message instead of a traceback."""

import contextlib
import difflib
import errno
import math
import os
import sys
from collections.abc import Iterable, Iterator


class UsageError(Exception):
    """The request cannot be carried out as given: exit status 2."""


class Interrupted(BaseException):
    """Ctrl-C or a signal stopped the work: exit status 130."""


class NodeLost(Exception):
    """Another node of the run never came, or has gone: exit status 1."""


def _has_working_folder() -> bool:
    with contextlib.suppress(FileNotFoundError):
        return bool(os.getcwd())
    return False


def describe_os_error(error: OSError, with_path: bool = True) -> str:
    if error.errno == errno.ENOENT and not os.path.isabs(str(error.filename)) and not _has_working_folder():
        return "the working folder has been deleted; change to another folder"
    cause = error.strerror or str(error)
    return f"cannot use {error.filename}: {cause}" if error.filename and with_path else cause


@contextlib.contextmanager
def system_errors_as_usage_errors() -> Iterator[None]:
    """Turn the operating system's refusal of a path or of a write into a UsageError that names the cause."""
    try:
        yield
    except OSError as error:
        if not error.errno:  # the program itself raised it, as a signal handler raises TimeoutError
            raise
        raise UsageError(describe_os_error(error)) from None
    except RuntimeError as error:
        # Before Python 3.13, Path.resolve raises this for a loop of symbolic links.
        if isinstance(error.__context__, OSError) and error.__context__.errno == errno.ELOOP:
            raise UsageError(describe_os_error(error.__context__)) from None
        raise


def require_linux() -> None:
    """Call it before importing anything that runs scripts."""
    if sys.platform != "linux":
        raise UsageError(
            "running scripts needs Linux (or WSL); list, explain, diagnose, merge and check --from work anywhere"
        )


def check_seconds(flag: str, seconds: float | None) -> None:
    if seconds is not None and not (math.isfinite(seconds) and seconds > 0):
        raise UsageError(f"{flag} must be a number of seconds above 0, not {seconds:g}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A clause naming the nearest choice, or nothing where none is near."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1) or [name for name in names if word and word in name]
    return f"; did you mean '{nearest[0]}'?" if nearest else ""
