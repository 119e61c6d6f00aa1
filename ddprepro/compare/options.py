"""The options of `compare`."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ddprepro.check.record.launch import require_runnable
from ddprepro.check.record.options import RecordOptions
from ddprepro.errors import UsageError

Mode = Literal["one_rank", "against", "resumed"]
_STALL_SECONDS = 60.0


def _parse_second(flag: str, command: str | list[str]) -> tuple[list[str], list[str]]:
    """Return the command to run for the value of --against or --resumed, and the words of that value."""
    if not isinstance(command, str):
        return command, command
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"{flag} is not a valid shell command: {str(error).lower()}") from None
    if not words:
        raise UsageError(f"{flag} needs a command, as in: {flag} 'torchrun --nproc_per_node=2 train.py'")
    return ["/bin/sh", "-c", command], words


@dataclass(frozen=True)
class CompareOptions:
    """The two commands, and how to run them."""

    mode: Mode
    first: RecordOptions
    second: RecordOptions
    second_words: list[str]
    steps: int | None  # None means all steps

    @classmethod
    def parse(
        cls,
        command: list[str],
        steps: int | None,
        against: str | list[str] | None,
        resumed: str | list[str] | None,
        timeout: float | None,
        cwd: Path | None,
        variables: dict[str, str],
    ) -> "CompareOptions":
        """Raise UsageError for an invalid option, before anything has been run."""
        if against is not None and resumed is not None:
            raise UsageError("give only one of --against and --resumed")
        if steps is not None and steps < 1:
            raise UsageError(f"--steps must be at least 1, or 'all', not {steps}")
        first = RecordOptions(command, variables, cwd, None, timeout, _STALL_SECONDS, "end", None, "hidden", False)
        require_runnable(first.command, variables, cwd, "compare")
        mode: Mode = "against" if against is not None else "resumed" if resumed is not None else "one_rank"
        other = against if against is not None else resumed
        second_command, words = (command, command) if other is None else _parse_second(f"--{mode}", other)
        second = replace(first, command=second_command)
        require_runnable(second.command, variables, cwd, "compare")
        return cls(mode, first, second, words, steps)

    @property
    def first_name(self) -> str:
        return "the uninterrupted run" if self.mode == "resumed" else "the command"

    @property
    def second_name(self) -> str:
        return "the resumed run" if self.mode == "resumed" else "the reference"
