"""Applying the catalog's signatures and the parsers to each window of a log."""

import builtins
import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ddprepro.catalog.evaluate_signature import evaluate_rule
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Confidence, Signature, SignatureRule
from ddprepro.catalog.signature_phrase_matching import find_any
from ddprepro.diagnose.events import ErrorEvent, FileEvents, Severity
from ddprepro.diagnose.matching.fuzzy_matching import resembles
from ddprepro.diagnose.matching.unmatched_errors import find_unmatched_errors
from ddprepro.diagnose.model import Occurrence, ProcessExit, Quote
from ddprepro.diagnose.parsers.error_details import details_rule_out
from ddprepro.diagnose.parsers.exceptions import LoggedError, error_starts, find_errors
from ddprepro.diagnose.parsers.nccl_warnings import find_warnings
from ddprepro.diagnose.parsers.nccl_watchdog import find_watchdog_lines
from ddprepro.diagnose.parsers.process_exits import EXIT_KEYWORDS, find_exits
from ddprepro.diagnose.parsers.progress import find_finish_lines, find_steps, looks_like_step
from ddprepro.diagnose.parsers.severity import error_event, severity_of_message
from ddprepro.diagnose.reading.log_window import LogWindow
from ddprepro.diagnose.reading.prefilter import RawWindow

# The prefilter selects each window that contains one of these, or one of the signatures' messages.
KEYWORDS = [
    "Traceback (most recent call last)",
    "terminate called",
    "NCCL WARN",
    "ast enqueued",
    ".py: error:",
    "ERROR",
    *(name for name in dir(builtins) if name.endswith("Error")),
    *EXIT_KEYWORDS,
]
_MAX_FRAME_CHARS = 1000
_MAX_SOURCE_LINE_CHARS = 200
_MAX_EXTENDED_ERRORS = 8


class Matcher:
    """Examines the windows of a log one at a time, and collects the events of each file in `files`.

    The catalog is split into causes and symptoms. A symptom is a known error that some other failure produces: a
    secondary error, a wrapper around another exception, or a timeout.
    """

    def __init__(self, catalog: Sequence[CatalogItem], recorded_exit: ProcessExit | None) -> None:
        self._symptoms = [item for item in catalog if isinstance(item, KnownError) and item.record.kind != "cause"]
        symptom_ids = {item.id for item in self._symptoms}
        signed = [(item, item.record.signature) for item in catalog if item.record.signature]
        self._causes = [(item, signature) for item, signature in signed if item.id not in symptom_ids]
        self._recorded_exit = recorded_exit
        self._extended_errors: set[str] = set()
        self.messages = [message for _, signature in signed for rule in signature.rules for message in rule.message]
        self.files: dict[int, FileEvents] = {}
        self.failed_ranks: set[tuple[str, int | None]] = set()  # grows when a failure is found on one more rank

    def examine(self, raw: RawWindow) -> FileEvents:
        """Add the window's events to those of its file, and return these."""
        events = self.files.setdefault(raw.source_index, FileEvents(raw.source.name, raw.source.attempt))
        window, errors = self._parse(raw)
        causes = list(self._match_causes(window, errors))
        symptoms = list(self._match_symptoms(window, errors))
        for position, report in find_exits(window):
            if not _is_in_ignored_error(errors, position):
                where = _event(window, errors, position).where
                symptoms.append((position, ErrorEvent(where, Severity.REPORTED, exit=report)))
        if raw.is_last and self._recorded_exit:
            events.errors.append(ErrorEvent(_end_of_log(window, errors), Severity.REPORTED, exit=self._recorded_exit))
        elif raw.is_last and not (causes or symptoms or raw.offset):
            causes = list(self._match_retyped_error(window, errors))
        events.errors += [event for _, event in causes + symptoms]
        events.errors += find_unmatched_errors(window, errors, [*dict(causes)], [*dict(symptoms)])
        events.steps.update(find_steps(window))
        events.finish_lines.update(find_finish_lines(window, bool(events.steps)))
        events.nccl_warnings += find_warnings(window)
        watchdog_lines = list(find_watchdog_lines(window))
        events.watchdog_lines += watchdog_lines
        self.failed_ranks.update((event.item.id, event.where.rank) for _, event in causes if event.item)
        self.failed_ranks.update(("watchdog", line.rank) for line in watchdog_lines)
        if raw.is_last:
            events.last_line = raw.line_number(len(raw.text))
            self._match_truncated_traceback(window, events)
        return events

    def _parse(self, raw: RawWindow) -> tuple[LogWindow, list[LoggedError]]:
        """Normalize a window and find its errors.

        When many ranks write at once, the start of a rank's traceback can be far before its error. The window is then
        extended with that rank's earlier lines, once for each distinct error.
        """
        window = LogWindow(raw)
        errors = find_errors(window)
        ranks = set()
        for error in errors if raw.earlier_blocks else ():
            rank = window.line_at(error.position).rank
            fingerprint = window.fingerprint(error.headline)
            is_new = fingerprint not in self._extended_errors and len(self._extended_errors) < _MAX_EXTENDED_ERRORS
            if rank is not None and is_new and not window.has_traceback_header(error.position):
                self._extended_errors.add(fingerprint)
                ranks.add(rank)
        if ranks:
            window = LogWindow(raw.with_earlier_lines_of(ranks))
            errors = find_errors(window)
        return window, errors

    def _match_causes(self, window: LogWindow, errors: list[LoggedError]) -> Iterator[tuple[int, ErrorEvent]]:
        for item, signature in self._causes:
            for rule, position, confidence, support in _apply_signature(signature, window):
                event = _event(window, errors, position, support)
                if details_rule_out(signature, event.where):
                    continue
                is_report = signature.signals and confidence != "possible" and event.severity > Severity.CAUGHT
                severity = (
                    Severity.REPORTED if is_report and not _is_in_ignored_error(errors, position) else event.severity
                )
                may_follow = rule.may_follow or severity == Severity.WARNING
                yield position, ErrorEvent(event.where, severity, item, confidence, may_follow)

    def _match_symptoms(self, window: LogWindow, errors: list[LoggedError]) -> Iterator[tuple[int, ErrorEvent]]:
        """Yield the secondary errors, wrappers and timeouts.

        A symptom with `certain_in` is expected from one type of process, such as the launcher. If it is only
        "possible" and was raised in the user's code, it is an ordinary error.
        """
        for item in self._symptoms:
            for _, position, confidence, _ in _apply_signature(item.record.signature, window):
                event = _event(window, errors, position)
                if confidence == "possible" and item.record.certain_in and event.where.location:
                    continue
                if item.record.certain_in == "launcher":
                    event = replace(event, severity=Severity.REPORTED)
                elif item.record.kind == "timeout" and event.severity == Severity.PRINTED:
                    event = replace(event, severity=Severity.FATAL)
                before = window.line_before(position) if item.record.kind == "after_effect" else None
                before = None if before and looks_like_step(before.text) else before
                yield position, replace(event, item=item, confidence=confidence, line_before=before)

    def _match_retyped_error(self, window: LogWindow, errors: list[LoggedError]) -> Iterator[tuple[int, ErrorEvent]]:
        """Try fuzzy matching. Programs make no typos, so it is tried only on a single error with no traceback."""
        if len(errors) != 1 or window.last_frame(errors[0].position):
            return
        (error,) = errors
        text = window.text[window.text_index(error.headline.start) : window.text_index(error.headline.stop)]
        for item, signature in self._causes:
            if resembles(text, signature):
                event = replace(_event(window, errors, error.position), item=item, confidence="possible")
                yield error.position, event

    def _match_truncated_traceback(self, window: LogWindow, events: FileEvents) -> None:
        """If the log ends inside a traceback, record that, and guess the cause from the last frame."""
        end = len(window.normalized)
        frame = window.last_frame(end)
        if not frame and window.has_traceback_header(end):  # the log ends before the first frame
            frame = range(window.tracebacks[-1].start, end)
        if not 0 < len(frame) < _MAX_FRAME_CHARS or error_starts(window.text[window.line_start(frame.start) :]):
            return
        events.truncation = window.occurrence(frame.stop - 1)
        events.last_frame_offset = window.quote(frame.start).offset
        for item, signature in self._causes:
            position = find_any(signature.last_frame, window.normalized[frame.start :], frame.start)
            if position is not None and window.tracebacks[-1].find(signature.ruled_out_by) is None:
                events.guesses.append(ErrorEvent(window.occurrence(position), Severity.FATAL, item, "possible"))


def _apply_signature(
    signature: Signature, window: LogWindow
) -> Iterator[tuple[SignatureRule, int, Confidence, int | None]]:
    """Yield the rule, the position, the confidence and the position of the supporting phrase for each match."""
    for rule in signature.rules:
        for position, is_complete in window.find_messages(rule.message):
            in_frame = partial(window.find_in_last_frame, position)
            in_traceback = window.traceback_at(position).find
            confidence, support = evaluate_rule(signature, rule, window.find, in_traceback, in_frame, is_complete)
            if confidence:
                yield rule, position, confidence, support


def _is_in_ignored_error(errors: list[LoggedError], position: int) -> bool:
    return any(position in error.headline for error in errors if error.is_ignored)


def _end_of_log(window: LogWindow, errors: list[LoggedError]) -> Occurrence:
    """Return a place after the last line. If the log ends with an error, that place is a part of the error."""
    end = Occurrence(Quote(0, sys.maxsize, sys.maxsize - 1, "", ""), error_id=(0, sys.maxsize))
    if errors and errors[-1].span.stop == len(window.normalized):
        return replace(end, error_id=window.occurrence(errors[-1].position, error=errors[-1].span).error_id)
    return end


def _event(window: LogWindow, errors: list[LoggedError], position: int, support: int | None = None) -> ErrorEvent:
    """Describe the message at a position, as a part of the error that contains it, if there is one.

    A message that comes after the end of an error gets no location, because the frames above it belong to that error.
    For example, a launcher's report may follow the traceback of another rank.
    """
    index = bisect_right(errors, position, key=lambda error: error.span.start) - 1
    if index >= 0 and position in (error := errors[index]).span:
        return error_event(window, error, position, support)
    where = window.occurrence(position, support)
    if index >= 0 and errors[index].position >= window.last_frame(position).start:
        return ErrorEvent(replace(where, location=None, frames_text=""), severity_of_message(window, position))
    ends_traceback = 0 < len(window.last_frame(position)) < _MAX_SOURCE_LINE_CHARS  # the exception's name was lost
    return ErrorEvent(where, Severity.FATAL if ends_traceback else severity_of_message(window, position))
