"""Deciding how well a signature matches an error. `diagnose`, `check` and `run` all use this evaluator."""

from collections.abc import Callable
from functools import partial

from ddprepro.catalog.signature import Confidence, Signature, SignatureRule, uncertainty
from ddprepro.catalog.signature_phrase_matching import find_any, normalize

PhraseFinder = Callable[[list[str]], int | None]  # returns the position of any of the phrases, or None


def evaluate_rule(
    signature: Signature,
    rule: SignatureRule,
    in_log: PhraseFinder,
    in_traceback: PhraseFinder,
    in_frame: PhraseFinder,
    is_complete: bool,
) -> tuple[Confidence | None, int | None]:
    """Evaluate a rule for one occurrence of its message.

    `in_log` searches the part of the log around the message, `in_traceback` the message's traceback, and `in_frame`
    the last frame before the message. `is_complete` is False if much of the message was cut off. Return the
    confidence, which is None if the rule does not match, and the position of the phrase that supports the match.
    """
    if in_traceback(signature.ruled_out_by + rule.ruled_out_by) is not None:
        return None, None
    searches = [(in_log, rule.nearby), (in_traceback, rule.supported_by), (in_frame, rule.raised_in)]
    supports = [find(phrases) for find, phrases in searches if phrases]
    if None in supports:
        return (rule.unsupported if is_complete else None), None
    return (rule.confidence if is_complete else "possible"), next(iter(supports), None)


def supported_causes(signature: Signature, frames: str, message: str) -> list[int]:
    """Return the numbers of the causes that an error shows. The list is empty if the error does not decide."""
    for evidence in signature.causes:
        searches = [(evidence.message, message), (evidence.supported_by, frames)]
        if all(find_any(phrases, normalize(text)) is not None for phrases, text in searches if phrases):
            return evidence.numbers
    return []


def match_exception(signature: Signature, frames: list[str], error: str) -> Confidence | None:
    """Return the highest confidence with which a signature matches an exception that is already parsed."""
    in_traceback = partial(find_any, normalized=normalize("".join([*frames, error])))
    in_frame = partial(find_any, normalized=normalize("".join(frames[-1:])))
    message = normalize(error)
    rules = [rule for rule in signature.rules if find_any(rule.message, message) is not None]
    finders = in_traceback, in_traceback, in_frame  # There is no log around the traceback.
    confidences = [evaluate_rule(signature, rule, *finders, is_complete=True)[0] for rule in rules]
    return min(filter(None, confidences), key=uncertainty, default=None)
