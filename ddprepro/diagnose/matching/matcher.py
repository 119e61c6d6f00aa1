"""Applying the signatures to one window."""

import builtins
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.phrases import find_any
from ddprepro.catalog.selection import CatalogItem
from ddprepro.diagnose.matching.fuzzy_matching import Retyped
from ddprepro.diagnose.matching.observations import Findings
from ddprepro.diagnose.matching.signature_rules import apply_rule
from ddprepro.diagnose.matching.unmatched_errors import add_unknown_errors
from ddprepro.diagnose.model import Quote, Sighting
from ddprepro.diagnose.parsers import process_exits
from ddprepro.diagnose.parsers.exceptions import Error, find_errors, names_an_error
from ddprepro.diagnose.parsers.job_continued import Aftermath
from ddprepro.diagnose.parsers.nccl_warnings import find_warnings
from ddprepro.diagnose.reading.log_window import Passage
from ddprepro.diagnose.reading.prefilter import Window

# Besides the signatures' messages, these make a stretch of a long log worth reading.
_CUES = [
    "Traceback (most recent call last)",
    "terminate called",
    "NCCL WARN",
    "ast enqueued",
    ".py: error:",
    "ERROR",
    *(name for name in dir(builtins) if name.endswith("Error")),
    *process_exits.CUES,
]
_LONGEST_FRAME = 1000
_MAX_FOLLOWED = 8


class Matcher:
    def __init__(self, cases: Sequence[CatalogItem], recorded_exit: process_exits.Ending | None) -> None:
        self._recorded_exit = recorded_exit
        self._symptoms = [entry for entry in cases if isinstance(entry, KnownError) and entry.record.kind != "cause"]
        symptom_ids = {entry.id for entry in self._symptoms}
        self._signed = [
            (one, one.record.signature) for one in cases if one.record.signature and one.id not in symptom_ids
        ]
        signatures = [signature for _, signature in self._signed] + [one.record.signature for one in self._symptoms]
        self.messages = [text for signature in signatures for rule in signature.rules for text in rule.message]
        self.cues = _CUES
        self._followed: set[str] = set()

    def examine(self, window: Window, findings: Findings) -> None:
        passage, errors = self._read(window)
        explained = self._find_causes(passage, errors, findings)
        dismissed = self._find_symptoms(passage, errors, findings)
        for position, ending in process_exits.find_endings(passage):
            findings.add_ending(ending, _sighting(passage, errors, position))
            dismissed.append(position)
        if window.is_last and self._recorded_exit:
            findings.add_ending(self._recorded_exit, _end_of_log(passage, errors))
            dismissed.append(len(passage.folded))
        if window.is_last and not (explained or window.offset):
            explained = self._find_retyped(passage, errors, dismissed, findings)
        add_unknown_errors(passage, errors, explained, dismissed, findings)
        for warning in find_warnings(passage):
            findings.add_nccl_warning(warning)
        findings.watchdogs.read(passage)
        if window.is_last:
            self._examine_cut_traceback(passage, findings)

    def _read(self, window: Window) -> tuple[Passage, list[Error]]:
        """Where many ranks write at once, one rank's frames lie far before its error, and must be fetched."""
        passage = Passage(window)
        errors = find_errors(passage)
        ranks = set()
        for error in errors if window.earlier else ():
            rank, gist = passage.rank_at(error.position), passage.gist(error.head)
            is_new = gist not in self._followed and len(self._followed) < _MAX_FOLLOWED
            if rank is not None and is_new and not passage.has_header(error.position):
                self._followed.add(gist)
                ranks.add(rank)
        if ranks:
            passage = Passage(window.with_earlier_lines_of(ranks))
            errors = find_errors(passage)
        return passage, errors

    def _find_causes(self, passage: Passage, errors: list[Error], findings: Findings) -> list[int]:
        positions, aftermath = [], Aftermath(passage)
        ignored = [error.head for error in errors if error.is_ignored]
        for case, signature in self._signed:
            for rule in signature.rules:
                for position, confidence, support in apply_rule(rule, signature, passage):
                    positions.append(position)
                    may_follow = rule.may_follow or any(position in head for head in ignored)
                    if aftermath.was_handled(position):
                        if confidence == "possible":
                            continue
                        confidence, may_follow = "possible", True
                    findings.add_match(case, confidence, _sighting(passage, errors, position, support), may_follow)
        return positions

    def _find_retyped(
        self, passage: Passage, errors: list[Error], dismissed: list[int], findings: Findings
    ) -> list[int]:
        """A program makes no slips, so this is tried only on a lone error with no traceback."""
        if len(errors) != 1 or dismissed or passage.last_frame(errors[0].position):
            return []
        sighting = _sighting(passage, errors, errors[0].position)
        retyped = Retyped(
            passage.text[passage.text_index(errors[0].head.start) : passage.text_index(errors[0].head.stop)]
        )
        similar = [case for case, signature in self._signed if retyped.resembles(signature)]
        for case in similar:
            findings.add_match(case, "possible", sighting)
        return [errors[0].position] * bool(similar)

    def _find_symptoms(self, passage: Passage, errors: list[Error], findings: Findings) -> list[int]:
        positions = [error.position for error in errors if "KeyboardInterrupt" in passage.gist(error.head)]
        aftermath = Aftermath(passage)
        for entry in self._symptoms:
            signature = entry.record.signature
            found = [
                position
                for rule in signature.rules
                for position, confidence, _ in apply_rule(rule, signature, passage)
                # In the user's own code, it is not the launcher that says so.
                if confidence != "possible" or not entry.record.certain_in or not passage.sighting(position).location
            ]
            if fatal := [one for one in found if entry.record.kind == "timeout" or not aftermath.was_handled(one)]:
                first = min(fatal, key=passage.place_in_log)
                findings.add_symptom(entry, _sighting(passage, errors, first))
            positions += found
        return positions

    def _examine_cut_traceback(self, passage: Passage, findings: Findings) -> None:
        end = len(passage.folded)
        frame = passage.last_frame(end)
        if not frame and passage.has_header(end):  # it was cut before its first frame
            frame = range(passage.tracebacks[-1].start, end)
        if not 0 < len(frame) < _LONGEST_FRAME or names_an_error(passage.text[passage.line_start(frame.start) :]):
            return
        findings.add_cut_traceback(passage.sighting(frame.stop - 1))
        for case, signature in self._signed:
            found = find_any(signature.last_frame, passage.folded[frame.start :], frame.start)
            if found is not None and passage.tracebacks[-1].find(signature.ruled_out_by) is None:
                findings.add_guess(case, passage.sighting(found))


def _end_of_log(passage: Passage, errors: list[Error]) -> Sighting:
    """Return a place after the last line. If the log ends with an error, that place is a part of the error."""
    end = Sighting(Quote(0, sys.maxsize, 0, "", ""), error=(0, sys.maxsize))
    if errors and errors[-1].whole.stop == len(passage.folded):
        return replace(end, error=passage.sighting(errors[-1].position).error)
    return end


def _sighting(passage: Passage, errors: list[Error], position: int, support: int | None = None) -> Sighting:
    index = bisect_right(errors, position, key=lambda error: error.whole.start) - 1
    if index >= 0 and position in errors[index].whole:
        return passage.sighting(position, support, errors[index].position)
    sighting = passage.sighting(position, support)
    # The frames above belong to an error that is over, such as a peer's before the launcher's report.
    follows_an_error = index >= 0 and errors[index].position >= passage.last_frame(position).start
    return replace(sighting, location=None) if follows_an_error else sighting
