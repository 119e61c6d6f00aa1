"""Working back from the end of a launch to the first failure that led there."""

from collections.abc import Sequence
from dataclasses import replace

from ddprepro.catalog.case import Case
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import uncertainty
from ddprepro.diagnose.error_order import (
    first_of,
    may_precede,
    precedes,
    without_damaged_copies,
    without_errors_after_stop,
    without_handled_errors,
)
from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.fatal_signals import ProcessExits
from ddprepro.diagnose.matching.match_groups import MatchGroup, group_matches
from ddprepro.diagnose.model import Occurrence
from ddprepro.diagnose.parsers.nccl_watchdog import WatchdogReports
from ddprepro.diagnose.timeline.launches import Launch

_TRANSPORT_FAILS = 1  # the number of this cause on the page of first_collective_timeout


def _precedence(item: CatalogItem | None) -> int:
    return item.record.precedence if isinstance(item, KnownError) else 0


def _details(item: CatalogItem | None) -> str | None:
    return item.record.signature.details if item and item.record.signature else None


def _replaces(specific: MatchGroup, general: MatchGroup) -> bool:
    """Return True if both match one error, and the first one's signature says that it is the more specific answer."""
    signature = specific.item.record.signature
    is_same_error = specific is not general and specific.best.error_id == general.best.error_id
    return bool(signature and is_same_error and general.item.id in signature.replaces)


class RootCause:
    """Sorts the errors that may have ended a launch into the first failure, and the errors that follow from it.

    A match is "confident" if it is likely or certain. It is "secondary" if it is only the result of another failure.

    Attributes:
        causes: The matches that may be the first failure, best first.
        secondary: The matches that follow from it.
        unknown: The first error that is not in the catalog. If there are no causes, it is the first failure.
        handled: An error that the program logged without ending, before the exception that did end it.
        interrupt: The first sign of Ctrl-C.
        timeout: The first timeout. `is_hang` is True if no failure before it explains it.
    """

    def __init__(self, launch: Launch, catalog: Sequence[CatalogItem], has_every_line: bool) -> None:
        self.launch = launch
        self.exits = ProcessExits(launch.errors)
        self.watchdogs = WatchdogReports(launch.watchdog_lines)
        self.watchdog_facts = self.watchdogs.facts(has_every_line)
        self.interrupt = next((error for error in launch.errors if error.kind == "interrupt"), None)
        errors, self.handled = without_handled_errors(without_damaged_copies(without_errors_after_stop(launch.errors)))
        self.timeout = next((error for error in self.symptoms("timeout") if error in errors), None)
        if launch.ending != "failed" and not launch.is_excerpt:
            errors = [error for error in errors if error.kind != "cause"]
        if launch.has_trained:
            errors = [error for error in errors if _details(error.item) != "first_collective"]
        self.unknown_errors = [error for error in errors if error.kind == "unknown"]
        self.unknown = first_of(self.unknown_errors)
        groups = group_matches(map(self._mark_if_later, [*errors, *self.exits.signal_matches(catalog)]))
        self.is_hang = self.timeout is not None and not self._follows_unknown_error(self.timeout.where)
        self._add_timeout_matches(groups, catalog)
        self._add_facts(groups)
        self.causes, self.secondary = self._split(list(groups.values()))
        self.is_hang &= not self.causes or self.causes[0].confidence == "possible"
        if self.is_hang and self.timeout:
            hangs = [item for item in catalog if isinstance(item, Case) and item.hang_calls and item.id not in groups]
            self.causes += [MatchGroup(case, [replace(self.timeout, confidence="possible")]) for case in hangs]
            self.causes.sort(key=lambda group: group.best.quote)

    def symptoms(self, *kinds: str) -> list[ErrorEvent]:
        """Return the first occurrence of each known error of the given kinds, with the highest precedence first."""
        first: dict[str, ErrorEvent] = {}
        for error in sorted(self.launch.errors, key=lambda error: error.severity == Severity.WARNING):
            if error.item and error.kind in kinds:
                first.setdefault(error.item.id, error)
        return sorted(first.values(), key=lambda error: -_precedence(error.item))

    def _mark_if_later(self, error: ErrorEvent) -> ErrorEvent:
        """Return a match as one that may follow from another failure, if an unknown error ended a process before it.

        A scheduler reports a lack of memory only when the job has ended, so the place of a report means nothing.
        """
        unknown = self.unknown
        is_later = unknown and unknown.severity == Severity.FATAL and precedes(unknown, error)
        return replace(error, may_follow=True) if is_later and error.severity != Severity.REPORTED else error

    def _follows_unknown_error(self, where: Occurrence) -> bool:
        unknown = self.unknown
        return bool(unknown and unknown.severity <= Severity.CAUGHT and may_precede(unknown.where, where))

    def _add_timeout_matches(self, groups: dict[str, MatchGroup], catalog: Sequence[CatalogItem]) -> None:
        """Add a match if the watchdogs show a collective mismatch, or a timeout before any collective has completed."""
        watchdogs = self.watchdogs
        is_at_start = watchdogs.is_in_first_collective and not self.launch.has_trained
        details = "collectives" if watchdogs.has_mismatch else "first_collective" if is_at_start else None
        if not (details and watchdogs.first_timeout and self.is_hang):
            return
        for item in catalog:
            if _details(item) == details:
                event = ErrorEvent(watchdogs.first_timeout, Severity.FATAL, item, "likely", may_follow=is_at_start)
                earlier = groups[item.id].events if item.id in groups else []
                groups[item.id] = MatchGroup(item, [*earlier, event], list(self.watchdog_facts))
                if details == "first_collective" and watchdogs.all_have_timed_out:
                    groups[item.id].causes = [_TRANSPORT_FAILS]

    def _add_facts(self, groups: dict[str, MatchGroup]) -> None:
        """Add to each match the sentence about its signal, and NCCL's warning if the match is about NCCL."""
        warning = min(self.launch.nccl_warnings, default=None)
        for group in groups.values():
            if signature := group.item.record.signature:
                group.facts += [fact for signal, fact in self.exits.facts.items() if signal in signature.signals]
                if warning and "nccl" in group.item.record.tags and signature.details != "collectives":
                    group.facts.append(f"NCCL printed this warning: {warning.text}")

    def _split(self, groups: list[MatchGroup]) -> tuple[list[MatchGroup], list[MatchGroup]]:
        """Return the matches that may be the root cause, best first, and the secondary matches.

        A confident match that no other failure can cause always wins. If two of them match the same error, only the
        one with the higher confidence is kept. At the same confidence, both are kept unless one replaces the other.

        Among the other confident matches, precedence counts before the order in the log. When a process is killed,
        its peers print their errors before the launcher reports the signal.

        A secondary match that is only "possible" is dropped, unless it has facts to show, as a signal does.
        """
        groups.sort(key=lambda group: (uncertainty(group.confidence), group.best.error_id))
        confident = [group for group in groups if group.confidence != "possible"]
        if primary := [group for group in confident if not group.may_follow]:
            highest = {group.best.error_id: group.confidence for group in reversed(primary)}
            causes = [group for group in primary if group.confidence == highest[group.best.error_id]]
            causes = [group for group in causes if not any(_replaces(other, group) for other in causes)]
            causes.sort(key=lambda group: group.best.error_id)
            return causes, [group for group in confident if group.may_follow]
        unknown = self.unknown if self.unknown and self.unknown.severity <= Severity.PRINTED else None
        failures = [error.where for error in (unknown, self.timeout, self.interrupt) if error]
        failures += [group.best for group in groups if group.best.location and not group.may_follow]
        secondary = [group for group in groups if self._is_secondary(group, failures)]
        if confident := [group for group in confident if group not in secondary]:
            cause = min(confident, key=lambda group: (-_precedence(group.item), group.best.quote))
            return [cause], secondary + [group for group in confident if group is not cause]
        causes = [group for group in groups if group not in secondary]
        return causes, [group for group in secondary if group.confidence != "possible" or group.facts]

    def _is_secondary(self, group: MatchGroup, failures: list[Occurrence]) -> bool:
        """Return True if a match can be the result of another failure, and the log contains such a failure."""
        unknown = self.unknown
        has_traceback = (
            unknown and unknown.severity <= Severity.CAUGHT and unknown.where.error_id != group.best.error_id
        )
        if group.confidence == "possible" and has_traceback and (group.may_follow or group.severity > Severity.CAUGHT):
            return True
        earlier = [other for other in failures if other.quote.line_id not in group.line_ids]
        return group.may_follow and any(may_precede(other, group.best) for other in earlier)
