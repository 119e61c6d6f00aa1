"""Where one rule of a signature holds in a passage."""

from collections.abc import Iterator

from ddprepro.catalog.phrases import find_any, message
from ddprepro.catalog.signature import Confidence, Signature, SignatureRule
from ddprepro.diagnose.reading.log_window import Passage


def _printed(rule: SignatureRule, passage: Passage) -> Iterator[tuple[int, bool]]:
    """Each copy of its message, and whether enough of it is there to be sure."""
    for phrase in map(message, rule.message):
        yield from ((position, True) for position in passage.messages(phrase))
        if cut := passage.cut_message(phrase):
            yield cut


def apply_rule(
    rule: SignatureRule, signature: Signature, passage: Passage
) -> Iterator[tuple[int, Confidence, int | None]]:
    """Each place where the rule holds, with its confidence and the position of what supports it."""
    for position, is_whole in _printed(rule, passage):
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
            yield position, rule.confidence if is_whole else "possible", next(iter(supports), None)
        elif rule.unsupported and is_whole:
            yield position, rule.unsupported, None
