"""What a diagnosis is made of."""

from dataclasses import dataclass, field

from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Confidence
from ddprepro.evidence.finding import Finding


@dataclass(frozen=True, order=True)
class Quote:
    """A line of a log. Quotes sort in the order of reading."""

    source_index: int
    line: int
    offset: int
    source: str = field(compare=False)
    text: str = field(compare=False)


@dataclass(frozen=True)
class Sighting:
    """One copy of a message."""

    quote: Quote
    rank: int | None = None
    location: str | None = None
    support: Quote | None = None
    package: str | None = None  # the frame that raised it, if not the user's
    said: str = ""  # the text from the start of its error
    error: tuple[int, int] = (0, 0)  # the source and the offset of that error, which several messages may share


@dataclass(frozen=True)
class Match:
    case: CatalogItem
    confidence: Confidence
    evidence: list[Quote]
    location: str | None  # the user's last frame
    rank: int | None  # the rank of the copy that is quoted
    ranks: list[int]
    copies: int
    facts: list[str] = field(default_factory=list)  # what this log's own figures say


@dataclass(frozen=True)
class Note:
    kind: str
    text: str
    quote: Quote | None = None
    location: str | None = None
    rank: int | None = None
    support: Quote | None = None  # the last error of a chain, or the type of a C++ exception
    facts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    matches: list[Match]  # best first
    notes: list[Note]
    findings: list[Finding] = field(default_factory=list)  # in dumps of calls or of stacks
