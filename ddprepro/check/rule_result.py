"""The value that a rule returns for each problem that it finds."""

from dataclasses import dataclass, field
from typing import Protocol

from ddprepro.diagnose.model import ProcessExit
from ddprepro.evidence.collectives import CollectiveHistory
from ddprepro.probe.protocol import Frame


@dataclass(frozen=True)
class SignatureInput:
    """Error texts to match against the catalog's signatures, in order to identify the case of a failure."""

    texts: list[str]  # the most informative text comes first
    fallback_evidence: list[str]  # evidence to add to the finding if no signature identifies a case
    recorded_exit: ProcessExit | None = None  # a death by a signal, which the texts may not mention


class MismatchPosition(Protocol):
    """The number of a mismatched collective, and the collectives of every rank in its process group."""

    @property
    def number(self) -> int: ...

    @property
    def histories(self) -> list[CollectiveHistory]: ...


@dataclass(frozen=True)
class RuleResult:
    """One problem that a rule found. It becomes a finding, unless a more specific rule supersedes it."""

    message: str
    location: str | None
    evidence: list[str] = field(default_factory=list)
    case: str | None = None  # a case that has exactly this cause; it must be one of the rule's `cases`
    subject: str | None = None  # if set, this result supersedes only the results that have the same subject
    signature_input: SignatureInput | None = None
    is_advice: bool = False  # True if correct code can look the same; advice supersedes nothing
    fix: str | None = None  # replaces the fix of the rule or of the case, if only a part of that fits
    suspect_ranks: list[int] = field(default_factory=list)  # empty unless the evidence sets some ranks apart
    mismatch: MismatchPosition | None = None  # the collective mismatch that the table in `evidence` shows


def location_of(frame: Frame | None) -> str | None:
    return frame.location if frame else None
