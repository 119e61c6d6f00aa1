"""What a rule has found, as a report gives it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    rule: str
    case: str | None  # the case that has this very cause, if there is one
    message: str
    location: str | None
    evidence: list[str]
    fix: str
