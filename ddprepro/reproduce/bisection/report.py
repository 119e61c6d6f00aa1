"""What `bisect` found, and its JSON."""

from typing import Literal

from pydantic import BaseModel, Field


class Trial(BaseModel):
    torch: str
    python: str = ""
    device: str = ""  # for a case
    behaviour: str | None = None  # equal on releases that behave alike; None for one that was passed over
    seen: str
    seconds: float = 0.0
    logs: list[str] = []


class BisectReport(BaseModel):
    format: Literal[1] = Field(default=1, alias="schema")
    ddprepro: str = ""
    command: str = ""
    interrupted: bool = False
    error: str | None = None
    before: str | None = None
    after: str | None = None
    passed_over_between: list[str] = []
    releases: list[str] = []
    runs: list[Trial] = []  # in the order tried

    def trial_of(self, release: str) -> Trial:
        return next(trial for trial in self.runs if trial.torch == release)

    @property
    def tried(self) -> list[Trial]:
        """Oldest first, less those passed over."""
        return sorted((run for run in self.runs if run.behaviour), key=lambda run: self.releases.index(run.torch))
