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
from ddprepro.diagnose.matching.collected_errors import MatchGroup, Observations, preferred_occurrence
from ddprepro.diagnose.matching.fuzzy_matching import resembles
from ddprepro.diagnose.matching.unmatched_errors import add_unmatched_errors
from ddprepro.diagnose.model import Occurrence, ProcessExit, Quote
from ddprepro.diagnose.parsers.error_details import details_rule_out
from ddprepro.diagnose.parsers.exceptions import LoggedError, error_starts, find_errors
from ddprepro.diagnose.parsers.job_continued import was_handled
from ddprepro.diagnose.parsers.nccl_warnings import find_warnings
from ddprepro.diagnose.parsers.process_exits import EXIT_KEYWORDS, find_exits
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
_MAX_EXTENDED_ERRORS = 8


class Matcher:
    """Examines the windows of a log one at a time, and collects the results in `observations`.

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
        self.observations = Observations()

    def examine(self, raw: RawWindow) -> None:
        window, errors = self._parse(raw)
        causes = self._match_causes(window, errors)
        symptoms = self._match_symptoms(window, errors)
        for position, process_exit in find_exits(window):
            self.observations.add_exit(process_exit, _occurrence(window, errors, position))
            symptoms.append(position)
        if raw.is_last and self._recorded_exit:
            self.observations.add_exit(self._recorded_exit, _end_of_log(window, errors))
        elif raw.is_last and not (causes or symptoms or raw.offset):
            causes = self._match_retyped_error(window, errors)
        add_unmatched_errors(window, errors, causes, symptoms, self.observations)
        for warning in find_warnings(window):
            self.observations.nccl_warning = min(self.observations.nccl_warning or warning, warning)
        self.observations.watchdogs.read(window)
        if raw.is_last:
            self._match_truncated_traceback(window)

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

    def _match_causes(self, window: LogWindow, errors: list[LoggedError]) -> list[int]:
        """Record each cause that matches, and return the positions of the matched messages."""
        positions = []
        ignored = [error.headline for error in errors if error.is_ignored]
        for item, signature in self._causes:
            for rule, position, confidence, support in _apply_signature(signature, window):
                if details_rule_out(signature, partial(_occurrence, window, errors, position)):
                    continue
                positions.append(position)
                may_follow = rule.may_follow or any(position in headline for headline in ignored)
                if was_handled(window, position):
                    if confidence == "possible":
                        continue
                    confidence = "possible"
                    may_follow = True
                occurrence = _occurrence(window, errors, position, support)
                self.observations.add_match(item, confidence, occurrence, may_follow)
        return positions

    def _match_symptoms(self, window: LogWindow, errors: list[LoggedError]) -> list[int]:
        """Record the first occurrence of each symptom, and return the positions of all of them.

        A symptom with `certain_in` is expected from one type of process, such as the launcher. If it is only
        "possible" and was raised in the user's code, it is an ordinary error.
        """
        positions = [error.position for error in errors if "KeyboardInterrupt" in window.fingerprint(error.headline)]
        for item in self._symptoms:
            matched = [
                position
                for _, position, confidence, _ in _apply_signature(item.record.signature, window)
                if confidence != "possible" or not item.record.certain_in or not window.occurrence(position).location
            ]
            is_timeout = item.record.kind == "timeout"
            if fatal := [position for position in matched if is_timeout or not was_handled(window, position)]:
                self.observations.add_symptom(item.id, _occurrence(window, errors, min(fatal, key=window.raw_index)))
            positions += matched
        return positions

    def _match_retyped_error(self, window: LogWindow, errors: list[LoggedError]) -> list[int]:
        """Try fuzzy matching. Programs make no typos, so it is tried only on a single error with no traceback."""
        if len(errors) != 1 or window.last_frame(errors[0].position):
            return []
        (error,) = errors
        text = window.text[window.text_index(error.headline.start) : window.text_index(error.headline.stop)]
        similar = [item for item, signature in self._causes if resembles(text, signature)]
        for item in similar:
            self.observations.add_match(item, "possible", _occurrence(window, errors, error.position))
        return [error.position] if similar else []

    def _match_truncated_traceback(self, window: LogWindow) -> None:
        """If the log ends inside a traceback, record that, and guess the cause from the last frame."""
        end = len(window.normalized)
        frame = window.last_frame(end)
        if not frame and window.has_traceback_header(end):  # the log ends before the first frame
            frame = range(window.tracebacks[-1].start, end)
        if not 0 < len(frame) < _MAX_FRAME_CHARS or error_starts(window.text[window.line_start(frame.start) :]):
            return
        observations = self.observations
        observations.truncation = preferred_occurrence(observations.truncation, window.occurrence(frame.stop - 1))
        for item, signature in self._causes:
            position = find_any(signature.last_frame, window.normalized[frame.start :], frame.start)
            if position is not None and window.tracebacks[-1].find(signature.ruled_out_by) is None:
                observations.guesses.setdefault(item.id, MatchGroup(item, "possible", window.occurrence(position)))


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


def _end_of_log(window: LogWindow, errors: list[LoggedError]) -> Occurrence:
    """Return a place after the last line. If the log ends with an error, that place is a part of the error."""
    end = Occurrence(Quote(0, sys.maxsize, 0, "", ""), error_id=(0, sys.maxsize))
    if errors and errors[-1].span.stop == len(window.normalized):
        return replace(end, error_id=window.occurrence(errors[-1].position, error=errors[-1].span).error_id)
    return end


def _occurrence(window: LogWindow, errors: list[LoggedError], position: int, support: int | None = None) -> Occurrence:
    """Describe the message at a position, as a part of the error that contains it, if there is one.

    A message that comes after the end of an error gets no location, because the frames above it belong to that error.
    For example, a launcher's report may follow the traceback of another rank.
    """
    index = bisect_right(errors, position, key=lambda error: error.span.start) - 1
    if index >= 0 and position in errors[index].span:
        return window.occurrence(position, support, errors[index].span)
    occurrence = window.occurrence(position, support)
    follows_an_error = index >= 0 and errors[index].position >= window.last_frame(position).start
    return replace(occurrence, location=None) if follows_an_error else occurrence
