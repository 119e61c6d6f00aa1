"""Everything that was seen in a log, with many ranks' copies as one."""

from dataclasses import dataclass, field
from enum import IntEnum

from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Confidence, doubt
from ddprepro.diagnose.model import Match, Quote, Sighting
from ddprepro.diagnose.parsers.error_details import facts_of
from ddprepro.diagnose.parsers.nccl_warnings import NcclWarning
from ddprepro.diagnose.parsers.nccl_watchdog import Watchdogs
from ddprepro.diagnose.parsers.process_exits import Ending


class Weight(IntEnum):
    """How much an error that fits no signature counts for."""

    CRASH = 0  # it has a traceback
    LINE = 1  # it has none
    SURVIVED = 2  # the job went on after it
    ALARM = 3  # a line that is only marked as an error


def _earlier(known: Sighting | None, new: Sighting) -> Sighting:
    """Of two ranks' copies of one error, the one whose frames were found."""
    if known and known.quote.text == new.quote.text and (known.location is None) != (new.location is None):
        return known if known.location else new
    return known if known and known.quote <= new.quote else new


@dataclass
class Copies:
    case: CatalogItem
    confidence: Confidence
    best: Sighting
    may_follow: bool = False  # from another failure
    ranks: set[int] = field(default_factory=set)
    places: set[tuple[int, int]] = field(default_factory=set)
    facts: list[str] = field(default_factory=list)

    def add(self, confidence: Confidence, sighting: Sighting, may_follow: bool) -> None:
        def merit(confidence: Confidence, sighting: Sighting, may_follow: bool) -> tuple[bool, bool, int, bool, Quote]:
            return confidence == "possible", may_follow, doubt(confidence), sighting.location is None, sighting.quote

        if merit(confidence, sighting, may_follow) < merit(self.confidence, self.best, self.may_follow):
            self.confidence, self.best, self.may_follow = confidence, sighting, may_follow
        if sighting.rank is not None:
            self.ranks.add(sighting.rank)
        self.places.add((sighting.quote.source_index, sighting.quote.line))

    def match(self) -> Match:
        best = self.best
        quotes = {quote.text: quote for quote in (best.support, best.quote) if quote}
        evidence = sorted(quotes.values(), key=lambda quote: quote is not best.quote)
        facts = facts_of(self.case.record.signature, best) + self.facts
        ranks, copies = sorted(self.ranks), len(self.places)
        return Match(self.case, self.confidence, evidence, best.location, best.rank, ranks, copies, facts)


def single(case: CatalogItem, sighting: Sighting) -> Copies:
    copies = Copies(case, "possible", sighting)
    copies.add("possible", sighting, False)
    return copies


class Findings:
    def __init__(self) -> None:
        self.copies: dict[str, Copies] = {}
        self.symptoms: dict[str, Sighting] = {}  # by the id of an entry that is no cause
        self.unknown: dict[Weight, Sighting] = {}
        self.last_crashes: dict[int | None, Sighting] = {}  # by rank
        self.endings: dict[Ending, Sighting] = {}
        self.guesses: dict[str, Copies] = {}
        self.cut: Sighting | None = None
        self.nccl_warning: NcclWarning | None = None
        self.watchdogs = Watchdogs()

    @property
    def rank_count(self) -> int:
        """Grows whenever a failure is seen on one more rank."""
        return sum(len(copies.ranks) for copies in self.copies.values()) + self.watchdogs.rank_count

    def add_match(
        self, case: CatalogItem, confidence: Confidence, sighting: Sighting, may_follow: bool = False
    ) -> None:
        copies = self.copies.setdefault(case.id, Copies(case, confidence, sighting, may_follow))
        copies.add(confidence, sighting, may_follow)

    def add_symptom(self, entry: KnownError, sighting: Sighting) -> None:
        self.symptoms[entry.id] = _earlier(self.symptoms.get(entry.id), sighting)

    def add_unknown_error(self, weight: Weight, sighting: Sighting) -> None:
        self.unknown[weight] = _earlier(self.unknown.get(weight), sighting)
        known = self.last_crashes.get(sighting.rank)
        if weight == Weight.CRASH and (not known or known.quote < sighting.quote):
            self.last_crashes[sighting.rank] = sighting

    def add_ending(self, ending: Ending, sighting: Sighting) -> None:
        self.endings[ending] = _earlier(self.endings.get(ending), sighting)

    def add_nccl_warning(self, warning: NcclWarning) -> None:
        self.nccl_warning = min(self.nccl_warning or warning, warning)

    def add_cut_traceback(self, sighting: Sighting) -> None:
        self.cut = _earlier(self.cut, sighting)

    def add_guess(self, case: CatalogItem, sighting: Sighting) -> None:
        self.guesses.setdefault(case.id, single(case, sighting))
