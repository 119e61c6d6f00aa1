"""What is asked of a recording."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ddprepro.errors import UsageError, check_seconds

Output = Literal["hidden", "shown", "on_stderr"]


@dataclass(frozen=True)
class Request:
    command: list[str]
    variables: dict[str, str]
    cwd: Path | None
    steps: int | None
    timeout: float | None
    stall: float
    on_deadlock: Literal["end", "report"]
    keep_in: Path | None
    output: Output
    foreground: bool

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise UsageError(f"--steps must be a whole number from 1 up, not {self.steps}")
        check_seconds("--timeout", self.timeout)
        check_seconds("--stall", self.stall)
        if self.on_deadlock not in ("end", "report"):
            raise UsageError(f"--on-deadlock is end or report, not '{self.on_deadlock}'")
        if self.output not in get_args(Output):
            raise UsageError(f"output is one of {', '.join(get_args(Output))}, not '{self.output}'")
        if any("=" in name for name in self.variables):
            raise UsageError("the name of an environment variable cannot contain '='")
        if self.cwd and not self.cwd.is_dir():
            raise UsageError(f"{self.cwd} is not a folder to run in")
