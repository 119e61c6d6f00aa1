"""Merging the copies of one error, which many ranks may print, into a single match."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddprepro.catalog.evaluate_signature import supported_causes
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import uncertainty
from ddprepro.diagnose.events import ErrorEvent
from ddprepro.diagnose.model import Match, Occurrence, Quote
from ddprepro.diagnose.parsers.error_details import error_details


def _evidence_order(event: ErrorEvent) -> tuple[bool, bool, int, bool, Quote]:
    """Return a key that puts first the event that is the best evidence for a match."""
    is_possible = event.confidence == "possible"
    is_signal = event.item and event.item.record.signature and event.item.record.signature.signals
    lacks_location = not event.where.location and not (is_signal and is_possible)
    return is_possible, event.may_follow, uncertainty(event.confidence), lacks_location, event.where.quote


@dataclass(eq=False)
class MatchGroup:
    """All the events that match one case or known error. `best` is the one that the diagnosis quotes."""

    item: CatalogItem
    events: list[ErrorEvent]
    facts: list[str] = field(default_factory=list)
    causes: list[int] = field(default_factory=list)  # set if more than the quoted error decides among the causes

    def __post_init__(self) -> None:
        best = min(self.events, key=_evidence_order)
        self.best: Occurrence = best.where
        self.confidence, self.may_follow, self.severity = best.confidence, best.may_follow, best.severity
        self.line_ids = {event.where.quote.line_id for event in self.events}

    def to_match(self) -> Match:
        best, signature = self.best, self.item.record.signature
        evidence = [best.quote, best.support] if best.support and best.support.line != best.quote.line else [best.quote]
        details = error_details(self.item, best)
        causes = self.causes or details.causes
        if signature and (details.is_general or not causes):
            message = "\n".join([best.error_text, best.quote.text, *self.facts])
            causes = supported_causes(signature, best.frames_text, message) or causes
        ranks = sorted({event.where.rank for event in self.events if event.where.rank is not None})
        facts, copies = details.facts + self.facts, len(self.line_ids)
        return Match(self.item, self.confidence, evidence, best.location, best.rank, ranks, copies, facts, causes)


def group_matches(events: Iterable[ErrorEvent]) -> dict[str, MatchGroup]:
    """Return the groups of the events that match a cause, by the id of the case or known error."""
    by_id = defaultdict(list)
    items = {}
    for event in events:
        if event.item and event.kind == "cause":
            by_id[event.item.id].append(event)
            items[event.item.id] = event.item
    return {item_id: MatchGroup(items[item_id], alike) for item_id, alike in by_id.items()}
