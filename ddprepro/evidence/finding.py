"""The Finding class, which the reports of both `check` and `diagnose` use."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """A problem that a rule detected in a job, with its location, the evidence, and how to fix it."""

    rule: str
    case: str | None  # the id of the case that has the same root cause, if there is one
    message: str
    location: str | None
    evidence: list[str]
    fix: str
    suspect_ranks: list[int] = field(default_factory=list)  # the ranks to look at, if the evidence shows them
