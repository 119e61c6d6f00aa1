"""Recognising an error message that a person typed by hand, in different letter case or with one misspelt word."""

import re
from difflib import SequenceMatcher

from ddprepro.catalog.signature import Signature
from ddprepro.catalog.signature_phrase_matching import find_any, normalize

_MIN_WORDS = 5  # in a shorter message, one different word can make it a different message
_MIN_SIMILARITY = 0.8


def _is_typo(typed: str, word: str) -> bool:
    return word.isalpha() and typed[0] == word[0] and SequenceMatcher(None, typed, word).ratio() >= _MIN_SIMILARITY


def _contains_with_typo(typed_words: list[str], message: str) -> bool:
    """Return True if the typed words contain the words of the message, of which at most one is misspelt."""
    words = re.findall(r"\w+", message.lower())
    if len(words) < _MIN_WORDS or len(set(words) - set(typed_words)) > 1:
        return False
    for start in range(len(typed_words) - len(words) + 1):
        differences = [(typed, word) for typed, word in zip(typed_words[start:], words, strict=False) if typed != word]
        if not differences or (len(differences) == 1 and _is_typo(*differences[0])):
            return True
    return False


def resembles(text: str, signature: Signature) -> bool:
    """Return True if the text is nearly one of the signature's messages.

    Only messages that have no placeholder, and that are "likely" or "certain" without a traceback, are tried.
    """
    typed_words = re.findall(r"\w+", text.lower())
    return any(
        any("{" not in message and _contains_with_typo(typed_words, message) for message in rule.message)
        and find_any(signature.ruled_out_by + rule.ruled_out_by, normalize(text)) is None
        for rule in signature.rules
        if not (rule.supported_by or rule.raised_in) and rule.confidence != "possible"
    )
