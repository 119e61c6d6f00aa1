"""The options with which `check` runs and records a command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ddprepro.errors import UsageError, check_seconds

OutputMode = Literal["hidden", "shown", "on_stderr"]


@dataclass(frozen=True)
class RecordOptions:
    """A command to run under the probe, with the options of `api.check`. Invalid options raise UsageError."""

    command: list[str]
    variables: dict[str, str]  # the command's environment
    cwd: Path | None
    steps: int | None
    timeout: float | None
    stall: float
    on_deadlock: Literal["end", "report"]
    record_folder: Path | None  # the folder of --record
    output: OutputMode
    foreground: bool  # True if the command gets this process's standard input, file descriptors and signals
    plan_file: Path | None = None  # the plan by which `compare` alters the job
    source_log: Path | None = None  # the file in which the probe lists the user's modules, for `reduce`
    wrapper: Sequence[str] = ()  # a program that runs the command, such as a sandbox
    # For a job whose files will be thrown away: once this returns True, the job is killed at once.
    is_finished: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise UsageError(f"--steps must be at least 1, not {self.steps}")
        check_seconds("--timeout", self.timeout)
        check_seconds("--stall", self.stall)
        if self.on_deadlock not in ("end", "report"):
            raise UsageError(f"--on-deadlock must be end or report, not '{self.on_deadlock}'")
        if self.output not in get_args(OutputMode):
            raise UsageError(f"output must be one of {', '.join(get_args(OutputMode))}, not '{self.output}'")
        if any("=" in name for name in self.variables):
            raise UsageError("the name of an environment variable cannot contain '='")
        if self.cwd and not self.cwd.is_dir():
            raise UsageError(f"the working directory {self.cwd} is not a folder")
