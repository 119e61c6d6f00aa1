"""What `bisect` found, and its JSON."""

from pydantic import BaseModel, Field

from ddprepro.reproduce.results.model import Header


class Trial(BaseModel):
    torch: str
    python: str = ""
    device: str = ""  # for a case
    behaviour: str | None = None  # equal on releases that behave alike; None for one that was passed over
    seen: str
    seconds: float = 0.0
    logs: list[str] = []


class BisectReport(Header):
    error: str | None = None
    before: str | None = None
    after: str | None = None
    passed_over_between: list[str] = Field(default_factory=list)
    releases: list[str] = Field(default_factory=list)
    runs: list[Trial] = Field(default_factory=list)  # in the order tried

    def trial_of(self, release: str) -> Trial:
        return next(trial for trial in self.runs if trial.torch == release)

    @property
    def tried(self) -> list[Trial]:
        """Oldest first, less those passed over."""
        return sorted((run for run in self.runs if run.behaviour), key=lambda run: self.releases.index(run.torch))
