"""The schema of the JSON report of `bisect`."""

from pydantic import BaseModel, Field

from ddprepro.reproduce.results.model import ReportHeader


class ReleaseResult(BaseModel):
    """The result of running the script or command on one torch release. `seen` describes it for people."""

    torch: str
    python: str = ""
    device: str = ""  # empty for a command
    behaviour: str | None = None  # equal on releases that behave the same way; None if the release was skipped
    seen: str
    seconds: float = 0.0
    logs: list[str] = []


class BisectReport(ReportHeader):
    """The result of a bisection.

    `before` is the last release with the old behaviour and `after` is the first release without it. Both are None if no
    change was found. `passed_over_between` lists the releases between them, which had to be skipped.
    """

    error: str | None = None
    before: str | None = None
    after: str | None = None
    passed_over_between: list[str] = Field(default_factory=list)
    releases: list[str] = Field(default_factory=list)
    runs: list[ReleaseResult] = Field(default_factory=list)  # in the order tried

    def result_on(self, release: str) -> ReleaseResult:
        return next(trial for trial in self.runs if trial.torch == release)

    @property
    def tried(self) -> list[ReleaseResult]:
        """The results on the releases that were not skipped, oldest release first."""
        return sorted((run for run in self.runs if run.behaviour), key=lambda run: self.releases.index(run.torch))
