"""From everything that was seen to one answer: causes before after-effects, and many ranks' copies as one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ddprepro.catalog.case import Case
from ddprepro.catalog.entry import Entry
from ddprepro.catalog.selection import Known
from ddprepro.catalog.signature import Confidence, doubt
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote, Sighting


def _earlier(known: Sighting | None, new: Sighting) -> Sighting:
    return known if known and known.quote <= new.quote else new


def _note(kind: str, text: str, sighting: Sighting) -> Note:
    return Note(kind, text, sighting.quote, sighting.location, sighting.rank)


@dataclass
class _Copies:
    case: Known
    confidence: Confidence
    best: Sighting
    ranks: set[int] = field(default_factory=set)
    places: set[tuple[int, int]] = field(default_factory=set)

    def add(self, confidence: Confidence, sighting: Sighting) -> None:
        def merit(confidence: Confidence, sighting: Sighting) -> tuple[int, bool, Quote]:
            return doubt(confidence), sighting.location is None, sighting.quote

        if merit(confidence, sighting) < merit(self.confidence, self.best):
            self.confidence, self.best = confidence, sighting
        if sighting.rank is not None:
            self.ranks.add(sighting.rank)
        self.places.add((sighting.quote.source_index, sighting.quote.line))

    def match(self) -> Match:
        best = self.best
        quotes = {quote.text: quote for quote in (best.support, best.quote) if quote}
        evidence = sorted(quotes.values(), key=lambda quote: quote is not best.quote)
        return Match(
            self.case, self.confidence, evidence, best.location, best.rank, sorted(self.ranks), len(self.places)
        )


def _single(case: Known, sighting: Sighting) -> Match:
    copies = _Copies(case, "possible", sighting)
    copies.add("possible", sighting)
    return copies.match()


class Findings:
    def __init__(self, cases: Sequence[Known]) -> None:
        self._hangs = [case for case in cases if isinstance(case, Case) and case.hang_calls]
        self._entries = sorted((one for one in cases if isinstance(one, Entry)), key=lambda one: -one.record.precedence)
        self._copies: dict[str, _Copies] = {}
        self._symptoms: dict[str, Sighting] = {}  # by the id of an after-effect's entry, or a time-out's
        self._guesses: dict[str, Match] = {}
        self._cut: Sighting | None = None
        self._crash: Sighting | None = None  # an unknown error with a traceback
        self._complaint: Sighting | None = None  # and one without

    def add_match(self, case: Known, confidence: Confidence, sighting: Sighting) -> None:
        self._copies.setdefault(case.id, _Copies(case, confidence, sighting)).add(confidence, sighting)

    def add_symptom(self, entry: Entry, sighting: Sighting) -> None:
        self._symptoms[entry.id] = _earlier(self._symptoms.get(entry.id), sighting)

    def _seen(self, *kinds: str) -> list[tuple[Entry, Sighting]]:
        seen = [entry for entry in self._entries if entry.id in self._symptoms and entry.record.kind in kinds]
        return [(entry, self._symptoms[entry.id]) for entry in seen]

    def add_unknown_error(self, sighting: Sighting, has_frames: bool) -> None:
        if has_frames:
            self._crash = _earlier(self._crash, sighting)
        else:
            self._complaint = _earlier(self._complaint, sighting)

    def add_cut_traceback(self, sighting: Sighting) -> None:
        self._cut = _earlier(self._cut, sighting)

    def add_guess(self, case: Known, sighting: Sighting) -> None:
        self._guesses.setdefault(case.id, _single(case, sighting))

    def conclude(self, skipped_repeats: bool) -> Diagnosis:
        matches = [copies.match() for copies in self._copies.values()]
        matches.sort(key=lambda match: (doubt(match.confidence), match.evidence[0]))
        timeouts = self._seen("timeout")
        if firm := [match for match in matches if match.confidence != "possible"]:
            matches, notes = firm, self._errors_before(firm[0]) + self._after_effects()
        elif timeouts and not self._crashed_before(timeouts[0][1].quote):
            entry, timeout = timeouts[0]
            matches += [_single(case, timeout) for case in self._hangs if case.id not in self._copies]
            matches.sort(key=lambda match: match.evidence[0])
            notes = [_note(entry.id, entry.advice(), timeout), *self._after_effects(but=entry)]
        elif matches:
            notes = self._errors_before(matches[0]) + self._after_effects()
        else:
            matches, notes = self._without_a_message()
        if skipped_repeats:
            text = "Some messages recur throughout the log. Only their first and last copies were read and counted."
            notes.append(Note("skipped_repeats", text))
        return Diagnosis(matches, notes)

    def _crashed_before(self, quote: Quote) -> bool:
        """Separate files have no order, so a crash in another file may have come first."""
        crash = self._crash
        return crash is not None and (crash.quote.source_index != quote.source_index or crash.quote < quote)

    def _errors_before(self, match: Match) -> list[Note]:
        if not self._crash:
            return []
        if self._crashed_before(match.evidence[0]):
            return [
                _note(
                    "unknown_error", "This error fits no case. It may have come first, and be the cause.", self._crash
                )
            ]
        return [_note("unknown_error", "This later error fits no case.", self._crash)]

    def _after_effects(self, but: Entry | None = None) -> list[Note]:
        seen = [sighting for entry, sighting in self._seen("timeout", "after_effect") if entry is not but]
        return [_note("after_effect", "An after-effect, not a cause.", sighting) for sighting in seen]

    def _without_a_message(self) -> tuple[list[Match], list[Note]]:
        symptoms = [_note(entry.id, entry.advice(), sighting) for entry, sighting in self._seen("after_effect")]
        if self._crash:
            text = "This is the first error, and it fits no case."
            if self._seen("timeout"):
                hangs = ", ".join(case.id for case in self._hangs)
                text += f" A rank that dies leaves the others to time out. If the job survived it, see {hangs}."
            return [], [_note("unknown_error", text, self._crash), *self._after_effects()]
        if self._complaint:
            symptoms.insert(0, _note("unknown_error", "This error fits no case.", self._complaint))
        if self._cut:
            text = "The traceback stops before the line that names the error. Give the rest of it."
            symptoms.insert(0, _note("cut_traceback", text, self._cut))
        return list(self._guesses.values()), symptoms
