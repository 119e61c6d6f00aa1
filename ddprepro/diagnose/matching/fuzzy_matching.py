"""Knowing a message that someone retyped: in other letter case, or with one word misspelt."""

import re
from difflib import SequenceMatcher

from ddprepro.catalog.phrases import find_any, fold
from ddprepro.catalog.signature import Signature

_MIN_WORDS = 5  # in fewer, a slip makes another message
_LEAST_LIKENESS = 0.8


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _is_a_slip(typed: str, word: str) -> bool:
    return word.isalpha() and typed[0] == word[0] and SequenceMatcher(None, typed, word).ratio() >= _LEAST_LIKENESS


def _nearly_holds(said: list[str], message: list[str]) -> bool:
    if len(message) < _MIN_WORDS or len(set(message) - set(said)) > 1:
        return False
    for start in range(len(said) - len(message) + 1):
        slips = [(typed, word) for typed, word in zip(said[start:], message, strict=False) if typed != word]
        if not slips or (len(slips) == 1 and _is_a_slip(*slips[0])):
            return True
    return False


class Retyped:
    def __init__(self, text: str) -> None:
        self._folded, self._words = fold(text), _words(text)

    def resembles(self, signature: Signature) -> bool:
        """Only messages that decide with no frames, and have no placeholder, are tried."""
        return any(
            any("{" not in text and _nearly_holds(self._words, _words(text)) for text in rule.message)
            and find_any(signature.ruled_out_by + rule.ruled_out_by, self._folded) is None
            for rule in signature.rules
            if not (rule.supported_by or rule.raised_in) and rule.confidence != "possible"
        )
