"""What a rule returns."""

from dataclasses import dataclass, field

from ddprepro.probe.protocol import Frame


@dataclass(frozen=True)
class SignatureInput:
    """Texts in which the catalog's signatures may name the case, the most telling first."""

    texts: list[str]
    otherwise: list[str]  # evidence to add if they name none


@dataclass(frozen=True)
class RuleResult:
    message: str
    location: str | None
    evidence: list[str] = field(default_factory=list)
    case: str | None = None  # only one that has this very cause, and is among the rule's `cases`
    subject: str | None = None  # if given, it supersedes only the faults that have the same
    to_recognise: SignatureInput | None = None
    is_advice: bool = False  # sound code can look the same; it supersedes nothing
    fix: str | None = None  # in place of the rule's, if it has no case


def location_of(position: Frame | None) -> str | None:
    return position.location if position else None
