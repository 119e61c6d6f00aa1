"""Collecting what the matcher finds in a log. Copies of one error from many ranks are merged."""

from dataclasses import dataclass, field
from enum import IntEnum

from ddprepro.catalog.evaluate_signature import supported_causes
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Confidence, uncertainty
from ddprepro.diagnose.model import Match, Occurrence, ProcessExit, Quote
from ddprepro.diagnose.parsers.error_details import error_details
from ddprepro.diagnose.parsers.nccl_warnings import NcclWarning
from ddprepro.diagnose.parsers.nccl_watchdog import WatchdogReports


class ErrorSeverity(IntEnum):
    """The types of error that match no signature. The type that is most likely to be the root cause comes first."""

    WITH_TRACEBACK = 0
    WITHOUT_TRACEBACK = 1
    SURVIVED = 2  # the job continued after the error
    ERROR_LINE = 3  # a line that is marked as an error, but names no exception


def preferred_occurrence(old: Occurrence | None, new: Occurrence) -> Occurrence:
    """Return the earlier occurrence. But if both have the same text and only one has a location, return that one."""
    if old and old.quote.text == new.quote.text and (old.location is None) != (new.location is None):
        return old if old.location else new
    return old if old and old.quote <= new.quote else new


def _sort_key(confidence: Confidence, occurrence: Occurrence, may_follow: bool) -> tuple[bool, bool, int, bool, Quote]:
    """Return a key that puts first the occurrence that is the best evidence for a match."""
    return confidence == "possible", may_follow, uncertainty(confidence), occurrence.location is None, occurrence.quote


@dataclass
class MatchGroup:
    """All the occurrences that match one case or known error. `best` is the one that the diagnosis quotes."""

    item: CatalogItem
    confidence: Confidence
    best: Occurrence
    may_follow: bool = False  # True if another failure could have caused this one
    ranks: set[int] = field(default_factory=set)
    line_ids: set[tuple[int, int]] = field(default_factory=set)
    facts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.add(self.confidence, self.best, self.may_follow)

    def add(self, confidence: Confidence, occurrence: Occurrence, may_follow: bool) -> None:
        if _sort_key(confidence, occurrence, may_follow) < _sort_key(self.confidence, self.best, self.may_follow):
            self.confidence, self.best, self.may_follow = confidence, occurrence, may_follow
        if occurrence.rank is not None:
            self.ranks.add(occurrence.rank)
        self.line_ids.add(occurrence.quote.line_id)

    def to_match(self) -> Match:
        best = self.best
        evidence = [best.quote, best.support] if best.support and best.support.text != best.quote.text else [best.quote]
        facts = error_details(self.item, best) + self.facts
        copies = len(self.line_ids)
        signature = self.item.record.signature
        causes = supported_causes(signature, best.frames_text, best.error_text) if signature else []
        ranks = sorted(self.ranks)
        return Match(self.item, self.confidence, evidence, best.location, best.rank, ranks, copies, facts, causes)


class Observations:
    """Everything that was found in a log so far.

    Attributes:
        matches: The causes that a signature matched, by id.
        symptoms: The first occurrence of each secondary error, wrapper and timeout, by id.
        unmatched: The first error of each severity that no signature matched.
        last_tracebacks: Each rank's last error that has a traceback and that no signature matched.
        exits: The process exits that launchers, schedulers and shells reported.
        truncation: The last line of the log, if the log ends inside a traceback.
        guesses: The causes that the last frame of that traceback suggests, by id.
        nccl_warning: The NCCL warning that is most likely to explain the failure.
        watchdogs: What the ranks' NCCL watchdogs printed.
    """

    def __init__(self) -> None:
        self.matches: dict[str, MatchGroup] = {}
        self.symptoms: dict[str, Occurrence] = {}
        self.unmatched: dict[ErrorSeverity, Occurrence] = {}
        self.last_tracebacks: dict[int | None, Occurrence] = {}
        self.exits: dict[ProcessExit, Occurrence] = {}
        self.truncation: Occurrence | None = None
        self.guesses: dict[str, MatchGroup] = {}
        self.nccl_warning: NcclWarning | None = None
        self.watchdogs = WatchdogReports()

    @property
    def rank_count(self) -> int:
        """Return a number that increases each time a failure is found on one more rank."""
        return sum(len(group.ranks) for group in self.matches.values()) + self.watchdogs.rank_count

    def add_match(self, item: CatalogItem, confidence: Confidence, where: Occurrence, may_follow: bool = False) -> None:
        group = self.matches.setdefault(item.id, MatchGroup(item, confidence, where, may_follow))
        group.add(confidence, where, may_follow)

    def add_symptom(self, known_error_id: str, occurrence: Occurrence) -> None:
        self.symptoms[known_error_id] = preferred_occurrence(self.symptoms.get(known_error_id), occurrence)

    def add_unmatched(self, severity: ErrorSeverity, occurrence: Occurrence) -> None:
        self.unmatched[severity] = preferred_occurrence(self.unmatched.get(severity), occurrence)
        last = self.last_tracebacks.get(occurrence.rank)
        if severity == ErrorSeverity.WITH_TRACEBACK and (not last or last.quote < occurrence.quote):
            self.last_tracebacks[occurrence.rank] = occurrence

    def add_exit(self, process_exit: ProcessExit, occurrence: Occurrence) -> None:
        self.exits[process_exit] = preferred_occurrence(self.exits.get(process_exit), occurrence)
