"""From everything that was seen to one answer: causes before after-effects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ddprepro.catalog.case import Case
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.phrases import letters
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import doubt
from ddprepro.diagnose.fatal_signals import add_deaths, first_to_fail
from ddprepro.diagnose.matching.observations import Copies, Findings, Weight, single
from ddprepro.diagnose.model import Diagnosis, Note, Quote, Sighting

_UNKNOWN = {
    Weight.CRASH: "This is the first error, and it fits no case.",
    Weight.LINE: "This error fits no case.",
    Weight.SURVIVED: "The job went on after this error, or Python ignored it. The real one may be missing here.",
    Weight.ALARM: "This line is marked as an error, and fits no case.",
}


def _note(kind: str, text: str, sighting: Sighting, facts: Sequence[str] = ()) -> Note:
    return Note(kind, text, sighting.quote, sighting.location, sighting.rank, sighting.support, list(facts))


def _may_precede(one: Sighting | None, other: Sighting) -> bool:
    """Separate files have no order."""
    return one is not None and (one.quote.source_index != other.quote.source_index or one.quote < other.quote)


def _line(quote: Quote) -> tuple[int, int]:
    return quote.source_index, quote.line


class Conclusion:
    def __init__(self, findings: Findings, cases: Sequence[CatalogItem], skipped_repeats: bool) -> None:
        self._seen, self._cases, self._skipped_repeats = findings, cases, skipped_repeats
        self._hangs = [case for case in cases if isinstance(case, Case) and case.hang_calls]
        self._entries = sorted(
            (one for one in cases if isinstance(one, KnownError)), key=lambda one: -one.record.precedence
        )
        self._crash = findings.unknown.get(Weight.CRASH)
        self._error = self._crash or findings.unknown.get(Weight.LINE)
        self._timeout = next(iter(self._symptoms("timeout")), None)
        self._watchdog_facts = findings.watchdogs.facts(has_every_line=not skipped_repeats)
        self._deaths = add_deaths(findings, cases)
        self._add_nccl_facts()

    def _symptoms(self, *kinds: str) -> list[tuple[KnownError, Sighting]]:
        seen = self._seen.symptoms
        return [(entry, seen[entry.id]) for entry in self._entries if entry.id in seen and entry.record.kind in kinds]

    def _add_nccl_facts(self) -> None:
        seen = self._seen
        desync = next(
            (case for case in self._cases if case.record.signature and case.record.signature.details == "collectives"),
            None,
        )
        first = seen.watchdogs.first
        if desync and first and seen.watchdogs.disagree and not _may_precede(self._crash, first):
            seen.add_match(desync, "likely", first)
            seen.copies[desync.id].facts += self._watchdog_facts
        for copies in seen.copies.values():
            if seen.nccl_warning and "nccl" in copies.case.record.tags and copies.case is not desync:
                copies.facts.append(f"NCCL's own warning: {seen.nccl_warning.text}")

    def _causes(self) -> tuple[list[Copies], list[Copies]]:
        """The matches that stand, best first, and those that only follow from another failure."""
        everything = sorted(self._seen.copies.values(), key=lambda one: (doubt(one.confidence), one.best.error))
        firm = [one for one in everything if one.confidence != "possible"]
        if own := [one for one in firm if not one.may_follow]:
            # Of two names for one error, the surer is the answer.
            surest = {one.best.error: one.confidence for one in reversed(own)}
            return [one for one in own if one.confidence == surest[one.best.error]], [o for o in firm if o.may_follow]
        timeout = self._timeout[1] if self._timeout else None
        earlier = [self._error, timeout, *(one.best for one in everything if one.best.location and not one.may_follow)]
        followers = [one for one in everything if one.may_follow and self._follows(one, filter(None, earlier))]
        standing = [one for one in everything if one not in followers]
        if firm := [one for one in standing if one in firm]:
            # A process that dies makes its peers fail before its launcher can say so.
            first = min(firm, key=lambda one: (-_precedence(one.case), one.best.quote))
            return [first], followers + [one for one in firm if one is not first]
        # A doubtful line that came to nothing is not worth listing; a signal is.
        return standing, [one for one in followers if one.confidence != "possible" or one.facts]

    def _follows(self, one: Copies, others: Iterable[Sighting]) -> bool:
        if one.confidence == "possible" and self._crash and self._crash.error != one.best.error:
            return True
        return any(_may_precede(other, one.best) and other.error != one.best.error for other in others)

    def diagnosis(self) -> Diagnosis:
        causes, followers = self._causes()
        is_firm = bool(causes) and causes[0].confidence != "possible"
        notes = []
        if not is_firm and self._timeout and not _may_precede(self._crash, self._timeout[1]):
            entry, timeout = self._timeout
            causes += [single(case, timeout) for case in self._hangs if case.id not in self._seen.copies]
            causes.sort(key=lambda one: one.best.quote)
            notes = [_note(entry.id, entry.advice(), timeout, self._watchdog_facts), *self._other_error(timeout)]
        elif causes:
            notes = self._other_error(causes[0].best)
        elif self._crash or (self._error and followers):
            notes = [self._first_error(followers), *self._last_error()]
        if causes or notes:
            notes += self._after_effects(causes, followers, notes)
        else:
            causes, notes = list(self._seen.guesses.values()), self._without_a_cause()
        if self._skipped_repeats:
            text = "Some messages recur throughout the log. Only their first and last copies were read and counted."
            notes.append(Note("skipped_repeats", text))
        return Diagnosis([one.match() for one in causes], notes)

    def _other_error(self, answer: Sighting) -> list[Note]:
        if self._error and _may_precede(self._error, answer) and self._error.error != answer.error:
            text = "This error fits no case. It may have come first, and be the cause."
            return [_note("unknown_error", text, self._error)]
        return [_note("unknown_error", "This later error fits no case.", self._crash)] if self._crash else []

    def _first_error(self, followers: list[Copies]) -> Note:
        assert self._error
        text, instead = _UNKNOWN[Weight.CRASH], [one.case.id for one in followers]
        if self._timeout:
            text += " A rank that dies leaves the others to time out."
            instead += [case.id for case in self._hangs]
        if instead:
            text += f" If the job survived it, see {', '.join(instead)}."
        return _note("unknown_error", text, self._error, self._origin(self._error) + self._deaths)

    def _last_error(self) -> list[Note]:
        """A traceback may be printed and survived, so the last one of the rank that failed is shown too."""
        failed, crashes = first_to_fail(self._seen), self._seen.last_crashes
        last = (failed and crashes.get(failed.rank)) or (self._crash and crashes.get(self._crash.rank))
        if not (last and self._crash) or letters(last.quote.text) == letters(self._crash.quote.text):
            return []
        return [_note("unknown_error", "This later error fits no case either.", last, self._origin(last))]

    def _origin(self, error: Sighting) -> list[str]:
        facts = [f"It was raised in {error.package}."] if error.package else []
        if (first := first_to_fail(self._seen)) and error.rank is None:
            facts.append(f"The launcher says that {first.who.format(first.rank)} failed.")
        return facts

    def _after_effects(self, causes: list[Copies], followers: list[Copies], notes: list[Note]) -> list[Note]:
        """One for each line, and none for an error that is part of the answer."""
        shown = {place for one in causes for place in one.places} | {_line(note.quote) for note in notes if note.quote}
        errors = {one.best.error for one in causes}
        seen = [sighting for _, sighting in self._symptoms("timeout", "after_effect")] + [one.best for one in followers]
        rest = {_line(one.quote): one for one in seen if _line(one.quote) not in shown and one.error not in errors}
        return [
            _note("after_effect", "An after-effect, not a cause.", replace(one, support=None)) for one in rest.values()
        ]

    def _without_a_cause(self) -> list[Note]:
        seen = self._seen
        notes = [_note(entry.id, entry.advice(), sighting) for entry, sighting in self._symptoms("after_effect")]
        if not self._error:
            notes += [_note(entry.id, entry.advice(), sighting) for entry, sighting in self._symptoms("wrapper")]
        if seen.unknown and ((weight := min(seen.unknown)) != Weight.ALARM or not (notes or seen.cut)):
            error = seen.unknown[weight]
            notes.insert(0, _note("unknown_error", _UNKNOWN[weight], error, self._origin(error)))
        ended = [(one, sighting) for one, sighting in seen.endings.items() if one.signal or not notes]
        if ended and (self._deaths or not notes):
            text = "A process failed, and the log does not show why."
            notes.insert(
                bool(self._error), _note("ending", text, min(ended, key=lambda e: e[1].quote)[1], self._deaths)
            )
        if seen.nccl_warning and not notes:
            notes.append(Note("unknown_error", "NCCL gave this warning, which fits no case.", seen.nccl_warning.quote))
        if seen.cut:
            text = "The traceback stops before the line that names the error. Give the rest of it."
            notes.insert(bool(self._error), _note("cut_traceback", text, seen.cut))
        return notes


def _precedence(known: CatalogItem) -> int:
    return known.record.precedence if isinstance(known, KnownError) else 0
