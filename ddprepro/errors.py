"""The errors that end a command with a message instead of a traceback."""

import difflib
import math
import sys
from collections.abc import Iterable


class UsageError(Exception):
    """The request cannot be carried out as given: exit status 2."""


class Interrupted(BaseException):
    """Ctrl-C or a signal stopped the work: exit status 130."""


class NodeLost(Exception):
    """Another node of the run never came, or has gone: exit status 1."""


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
