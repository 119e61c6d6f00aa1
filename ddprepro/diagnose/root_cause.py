"""Choosing the root cause among all the errors that were found in a log, and writing the notes of the diagnosis."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ddprepro.catalog.case import Case
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import uncertainty
from ddprepro.catalog.signature_phrase_matching import letters_only
from ddprepro.diagnose.fatal_signals import add_signal_matches, first_failed_rank
from ddprepro.diagnose.matching.collected_errors import ErrorSeverity, MatchGroup, Observations
from ddprepro.diagnose.model import Diagnosis, Note, Occurrence
from ddprepro.diagnose.reading.dump_detection import WHERE_DUMPS_ARE

_UNMATCHED_TEXT = {
    ErrorSeverity.WITH_TRACEBACK: "Start with this error. It is the first one that ddprepro does not recognise.",
    ErrorSeverity.WITHOUT_TRACEBACK: "The log contains this error, which ddprepro does not recognise.",
    ErrorSeverity.SURVIVED: "The job survived this error, or Python ignored it. The log may not show the root cause.",
    ErrorSeverity.ERROR_LINE: "This line is marked as an error, but ddprepro does not recognise it.",
}
_LATER_ERROR_TEXT = "The log also contains this later error, which ddprepro does not recognise."
_SKIPPED_TEXT = "Some messages repeat throughout the log. ddprepro read and counted only their first and last copies."


def _note(kind: str, text: str, about: Occurrence, facts: Sequence[str] = ()) -> Note:
    return Note(kind, text, about.quote, about.location, about.rank, about.support, list(facts))


def _may_precede(first: Occurrence | None, second: Occurrence) -> bool:
    """Return True if `first` may have happened before `second`. The order of lines in different files is unknown."""
    return first is not None and (first.quote.source_index != second.quote.source_index or first.quote < second.quote)


def _precedence(item: CatalogItem) -> int:
    return item.record.precedence if isinstance(item, KnownError) else 0


def _replaces(specific: MatchGroup, general: MatchGroup) -> bool:
    """Return True if both match one error, and the first one's signature says that it is the more specific answer."""
    signature = specific.item.record.signature
    is_same_error = specific is not general and specific.best.error_id == general.best.error_id
    return bool(signature and is_same_error and general.item.id in signature.replaces)


class RootCauseAnalysis:
    """Turns the observations from a whole log into a diagnosis.

    A match is "confident" if it is likely or certain. It is "secondary" if it is only the result of another failure.
    """

    def __init__(self, observations: Observations, catalog: Sequence[CatalogItem], skipped_repeats: bool) -> None:
        self._observed = observations
        self._skipped_repeats = skipped_repeats
        self._hang_cases = [item for item in catalog if isinstance(item, Case) and item.hang_calls]
        self._known_errors = [item for item in catalog if isinstance(item, KnownError)]
        self._known_errors.sort(key=_precedence, reverse=True)
        self._unmatched_traceback = observations.unmatched.get(ErrorSeverity.WITH_TRACEBACK)
        self._unmatched_error = self._unmatched_traceback or observations.unmatched.get(ErrorSeverity.WITHOUT_TRACEBACK)
        self._timeout = next(iter(self._symptoms("timeout")), None)
        self._watchdog_facts = observations.watchdogs.facts(has_every_line=not skipped_repeats)
        self._signal_facts = add_signal_matches(observations, catalog)
        self._add_nccl_facts(catalog)

    @property
    def _has_nccl_timeout(self) -> bool:
        text = f"{self._timeout[1].quote.text} {self._timeout[1].error_text}" if self._timeout else ""
        return bool(self._observed.watchdogs.rank_count) or "nccl" in text.lower()

    def _symptoms(self, *kinds: str) -> list[tuple[KnownError, Occurrence]]:
        """Return the observed known errors of the given kinds, with the highest precedence first."""
        seen = self._observed.symptoms
        return [(item, seen[item.id]) for item in self._known_errors if item.id in seen and item.record.kind in kinds]

    def _add_nccl_facts(self, catalog: Sequence[CatalogItem]) -> None:
        """Add a match if the watchdogs show a collective mismatch, and add NCCL's warning to other NCCL matches."""
        observed = self._observed
        signed = [(item, item.record.signature) for item in catalog if item.record.signature]
        mismatches = [item for item, signature in signed if signature.details == "collectives"]
        timeout = observed.watchdogs.first_timeout
        if timeout and observed.watchdogs.has_mismatch and not _may_precede(self._unmatched_traceback, timeout):
            for item in mismatches:
                observed.add_match(item, "likely", timeout)
                observed.matches[item.id].facts += self._watchdog_facts
        for group in observed.matches.values():
            if observed.nccl_warning and "nccl" in group.item.record.tags and group.item not in mismatches:
                group.facts.append(f"NCCL printed this warning: {observed.nccl_warning.text}")

    def _split_matches(self) -> tuple[list[MatchGroup], list[MatchGroup]]:
        """Return the matches that may be the root cause, best first, and the secondary matches.

        A confident match that no other failure can cause always wins. If two of them match the same error, only the
        one with the higher confidence is kept. At the same confidence, both are kept unless one replaces the other.

        Among the other confident matches, precedence counts before the order in the log. When a process is killed,
        its peers print their errors before the launcher reports the signal.

        A secondary match that is only "possible" is dropped, unless it has facts to show, as a signal does.
        """
        groups = list(self._observed.matches.values())
        groups.sort(key=lambda group: (uncertainty(group.confidence), group.best.error_id))
        confident = [group for group in groups if group.confidence != "possible"]
        if primary := [group for group in confident if not group.may_follow]:
            highest = {group.best.error_id: group.confidence for group in reversed(primary)}
            causes = [group for group in primary if group.confidence == highest[group.best.error_id]]
            causes = [group for group in causes if not any(_replaces(other, group) for other in causes)]
            return causes, [group for group in confident if group.may_follow]
        failures = [self._unmatched_error, self._timeout[1] if self._timeout else None]
        failures += [group.best for group in groups if group.best.location and not group.may_follow]
        secondary = [group for group in groups if self._is_secondary(group, filter(None, failures))]
        if confident := [group for group in confident if group not in secondary]:
            cause = min(confident, key=lambda group: (-_precedence(group.item), group.best.quote))
            return [cause], secondary + [group for group in confident if group is not cause]
        causes = [group for group in groups if group not in secondary]
        return causes, [group for group in secondary if group.confidence != "possible" or group.facts]

    def _is_secondary(self, group: MatchGroup, failures: Iterable[Occurrence]) -> bool:
        """Return True if a match can be the result of another failure, and the log contains such a failure."""
        if not group.may_follow:
            return False
        traceback = self._unmatched_traceback
        if group.confidence == "possible" and traceback and traceback.error_id != group.best.error_id:
            return True
        return any(_may_precede(other, group.best) and other.error_id != group.best.error_id for other in failures)

    def diagnosis(self) -> Diagnosis:
        causes, secondary = self._split_matches()
        is_confident = bool(causes) and causes[0].confidence != "possible"
        notes = []
        if not is_confident and self._timeout and not _may_precede(self._unmatched_traceback, self._timeout[1]):
            item, timeout = self._timeout
            new_hangs = [case for case in self._hang_cases if case.id not in self._observed.matches]
            causes += [MatchGroup(case, "possible", timeout) for case in new_hangs]
            causes.sort(key=lambda group: group.best.quote)
            notes = [_note(item.id, item.advice(), timeout, self._watchdog_facts), *self._other_error_notes(timeout)]
        elif causes:
            notes = self._other_error_notes(causes[0].best)
        elif self._unmatched_error and (self._unmatched_traceback or secondary):
            notes = [self._first_error_note(self._unmatched_error, secondary), *self._last_error_notes()]
        if causes or notes:
            notes += self._secondary_error_notes(causes, secondary, notes)
        else:
            causes = list(self._observed.guesses.values())
            notes = self._notes_without_cause()
        if self._has_nccl_timeout and (not is_confident or self._observed.watchdogs.has_mismatch):
            notes.append(Note("dumps", WHERE_DUMPS_ARE))
        if self._skipped_repeats:
            notes.append(Note("skipped_repeats", _SKIPPED_TEXT))
        return Diagnosis([group.to_match() for group in causes], notes)

    def _other_error_notes(self, cause: Occurrence) -> list[Note]:
        """Return a note about an unmatched error in a log that also has a match."""
        error = self._unmatched_error
        if error and _may_precede(error, cause) and error.error_id != cause.error_id:
            text = "ddprepro does not recognise this other error. It may have happened first, and be the root cause."
            return [_note("unknown_error", text, error)]
        if self._unmatched_traceback:
            return [_note("unknown_error", _LATER_ERROR_TEXT, self._unmatched_traceback)]
        return []

    def _first_error_note(self, error: Occurrence, secondary: list[MatchGroup]) -> Note:
        text = _UNMATCHED_TEXT[ErrorSeverity.WITH_TRACEBACK]
        alternatives = [group.item.id for group in secondary]
        if self._timeout:
            text += " When one rank fails, the other ranks time out while they wait for it."
            alternatives += [case.id for case in self._hang_cases]
        if alternatives:
            text += f" If the job survived it, consider these causes instead: {', '.join(alternatives)}."
        return _note("unknown_error", text, error, self._origin_facts(error) + self._signal_facts)

    def _last_error_notes(self) -> list[Note]:
        """Return a note about the failed rank's last traceback, since the job may have survived the first one."""
        if not (first := self._unmatched_traceback):
            return []
        failed = first_failed_rank(self._observed)
        by_rank = self._observed.last_tracebacks
        last = by_rank.get(failed.rank if failed and failed.rank in by_rank else first.rank)
        if not last or letters_only(last.quote.text) == letters_only(first.quote.text):
            return []
        return [_note("unknown_error", _LATER_ERROR_TEXT, last, self._origin_facts(last))]

    def _origin_facts(self, error: Occurrence) -> list[str]:
        """Return sentences that say which package raised an error, and on which rank if its line does not say."""
        facts = [f"The error was raised in {error.package_frame}."] if error.package_frame else []
        if (failed := first_failed_rank(self._observed)) and error.rank is None:
            facts.append(f"The launcher reports that {failed.label.format(failed.rank)} failed.")
        return facts

    def _secondary_error_notes(
        self, causes: list[MatchGroup], secondary: list[MatchGroup], notes: list[Note]
    ) -> list[Note]:
        """Return one note for each line with a secondary error, unless the diagnosis already shows that error."""
        shown_lines = {line_id for group in causes for line_id in group.line_ids}
        shown_lines |= {note.quote.line_id for note in notes if note.quote}
        shown_errors = {group.best.error_id for group in causes}
        errors = [error for _, error in self._symptoms("timeout", "after_effect")] + [group.best for group in secondary]
        by_line = {error.quote.line_id: error for error in errors if error.error_id not in shown_errors}
        text = "This is a secondary error. It is the result of another failure."
        unshown = [error for line_id, error in by_line.items() if line_id not in shown_lines]
        return [_note("after_effect", text, replace(error, support=None)) for error in unshown]

    def _notes_without_cause(self) -> list[Note]:
        """Return the notes for a log in which no cause matched and no unmatched error has a traceback."""
        observed = self._observed
        notes = [_note(item.id, item.advice(), error) for item, error in self._symptoms("after_effect")]
        if not self._unmatched_error:
            notes += [_note(item.id, item.advice(), error) for item, error in self._symptoms("wrapper")]
        severity = min(observed.unmatched, default=None)
        if severity is not None and (severity != ErrorSeverity.ERROR_LINE or not (notes or observed.truncation)):
            error = observed.unmatched[severity]
            notes.insert(0, _note("unknown_error", _UNMATCHED_TEXT[severity], error, self._origin_facts(error)))
        after_error = 1 if self._unmatched_error else 0
        exits = [occurrence for report, occurrence in observed.exits.items() if report.signal or not notes]
        if exits and (self._signal_facts or not notes):
            first_exit = min(exits, key=lambda occurrence: occurrence.quote)
            text = "A process failed, but the log does not show why."
            notes.insert(after_error, _note("ending", text, first_exit, self._signal_facts))
        if observed.nccl_warning and not notes:
            text = "NCCL printed this warning, which ddprepro does not recognise."
            notes.append(Note("unknown_error", text, observed.nccl_warning.quote))
        if observed.truncation:
            text = "The traceback stops before the line that names the error. Run diagnose on the whole traceback."
            notes.insert(after_error, _note("cut_traceback", text, observed.truncation))
        return notes
