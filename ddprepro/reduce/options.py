"""The options of `reduce`."""

import os
from dataclasses import dataclass
from pathlib import Path

from ddprepro.check.record.launch import require_runnable
from ddprepro.check.rules import find_rule
from ddprepro.errors import UsageError, check_seconds


@dataclass(frozen=True)
class ReduceOptions:
    """The arguments of `api.reduce`. Invalid ones raise UsageError."""

    command: list[str]
    out: Path
    budget: float
    steps: int | None
    ignore: list[str]
    allow_unconfined: bool
    cwd: Path | None
    variables: dict[str, str]

    def __post_init__(self) -> None:
        check_seconds("--budget", self.budget)
        if self.steps is not None and self.steps < 1:
            raise UsageError(f"--steps must be at least 1, not {self.steps}")
        if not self.command:
            raise UsageError("give a command, as in: ddprepro reduce --out my_case -- python train.py")
        if self.cwd and not self.cwd.is_dir():
            raise UsageError(f"the working directory {self.cwd} is not a folder")
        require_runnable(self.command, self.variables, self.cwd, "reduce --out DIR")
        self.ignore[:] = [find_rule(name).id for name in self.ignore]
        out = self.out.resolve()
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UsageError(f"--out {self.out} already exists and is not an empty folder; choose another name")
        nearest = next(folder for folder in (out, *out.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UsageError(f"cannot create --out {self.out}, because {nearest} is not a folder that you can write in")
