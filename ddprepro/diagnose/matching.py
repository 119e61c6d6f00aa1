"""Applying the signatures to one window."""

import re
from collections.abc import Iterator, Sequence

from ddprepro.catalog.entry import Entry
from ddprepro.catalog.phrases import find_any, fold, message
from ddprepro.catalog.selection import Known
from ddprepro.catalog.signature import Confidence, Signature, SignatureRule
from ddprepro.diagnose.conclusion import Findings
from ddprepro.diagnose.echo import is_echo
from ddprepro.diagnose.passage import Passage
from ddprepro.diagnose.scan import Window

_EXCEPTION = re.compile(r"(?:Error(?<=[A-Za-z]Error)|Exception|KeyboardInterrupt)(?=: |$)", re.MULTILINE)
_MESSAGE_REACH = 400
_CLASS_NAME_REACH = 40
_LONGEST_FRAME = 1000
_MOST_EXCEPTIONS = 64


def _messages(signature: Signature) -> list[str]:
    return [text for rule in signature.rules for text in rule.message]


class Matcher:
    def __init__(self, cases: Sequence[Known]) -> None:
        others = [entry for entry in cases if isinstance(entry, Entry) and entry.record.kind != "cause"]
        self._signed = [(one, one.record.signature) for one in cases if one.record.signature and one not in others]
        self._symptoms = [entry for entry in others if entry.record.kind != "wrapper"]
        self._no_causes = ["KeyboardInterrupt", *(text for one in others for text in _messages(one.record.signature))]
        signatures = [signature for _, signature in self._signed] + [one.record.signature for one in self._symptoms]
        texts = [text for signature in signatures for text in _messages(signature)]
        self.messages = [message(text) for text in [*texts, "Traceback (most recent call last)"]]

    def examine(self, window: Window, findings: Findings) -> None:
        passage = Passage(window)
        explained: set[int] = set()
        for case, signature in self._signed:
            for rule in signature.rules:
                for position, confidence, support in _apply(rule, signature, passage):
                    findings.add_match(case, confidence, passage.sighting(position, support))
                    explained.add(passage.traceback_at(position).start)
        for entry in self._symptoms:
            signature = entry.record.signature
            if found := [position for rule in signature.rules for position, _, _ in _apply(rule, signature, passage)]:
                findings.add_symptom(entry, passage.sighting(min(found, key=passage.place_in_log)))
        for position in _other_errors(passage, self._no_causes):
            if passage.traceback_at(position).start not in explained:
                findings.add_unknown_error(passage.sighting(position), bool(passage.last_frame(position)))
        if window.is_last:
            self._examine_cut_traceback(passage, findings)

    def _examine_cut_traceback(self, passage: Passage, findings: Findings) -> None:
        frame = passage.last_frame(len(passage.folded))
        if not 0 < len(frame) < _LONGEST_FRAME or _EXCEPTION.search(passage.text, passage.text_index(frame.start)):
            return
        findings.add_cut_traceback(passage.sighting(frame.stop - 1))
        for case, signature in self._signed:
            found = find_any(signature.last_frame, passage.folded[frame.start :], frame.start)
            if found is not None and passage.tracebacks[-1].find(signature.ruled_out_by) is None:
                findings.add_guess(case, passage.sighting(found))


def _apply(rule: SignatureRule, signature: Signature, passage: Passage) -> Iterator[tuple[int, Confidence, int | None]]:
    """Each place where the rule holds, with its confidence and the position of what supports it."""
    for position in (position for text in rule.message for position in passage.messages(message(text))):
        traceback = passage.traceback_at(position)
        if traceback.find(signature.ruled_out_by + rule.ruled_out_by) is not None:
            continue
        supports = []
        if rule.supported_by:
            supports.append(traceback.find(rule.supported_by))
        if rule.raised_in:
            frame = passage.last_frame(position)
            supports.append(find_any(rule.raised_in, passage.folded[frame.start : frame.stop], frame.start))
        if None not in supports:
            yield position, rule.confidence, next(iter(supports), None)
        elif rule.unsupported:
            yield position, rule.unsupported, None


def _other_errors(passage: Passage, no_causes: list[str]) -> Iterator[int]:
    """The exceptions that are neither a shared symptom nor a wrapper."""
    text = passage.text
    starts = [found.start() for found in _EXCEPTION.finditer(text)]
    examined = 0
    for start, following in zip(starts, [*starts[1:], len(text)], strict=False):
        position = passage.position(start + 1) - 1
        if not passage.owns(position) or is_echo(text, start):
            continue
        name = text[max(0, start - _CLASS_NAME_REACH) : start].rpartition(" ")[2]
        said = text[start : min(following, start + _MESSAGE_REACH)].partition("Traceback (")[0]
        if find_any(no_causes, fold(name + said)) is None:
            yield position
        examined += 1
        if examined == _MOST_EXCEPTIONS:
            return
