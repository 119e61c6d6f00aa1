"""The errors in a passage that no signature explains."""

from ddprepro.diagnose.matching.observations import Findings, Weight
from ddprepro.diagnose.parsers.exceptions import Error, find_alarms
from ddprepro.diagnose.parsers.job_continued import Aftermath
from ddprepro.diagnose.reading.log_window import Passage

_MOST = 64


def _holds(stretch: range, positions: list[int]) -> bool:
    return any(position in stretch for position in positions)


def _chains(passage: Passage, errors: list[Error]) -> list[list[Error]]:
    """Exceptions that were raised from each other, or each while handling the last."""
    chains: dict[tuple[bool, int], list[Error]] = {}
    for error in errors:
        has_frames = bool(passage.last_frame(error.position))
        start = passage.traceback_at(error.position).start if has_frames else error.position
        chains.setdefault((has_frames, start), []).append(error)
    return list(chains.values())


def _unexplained(passage: Passage, chain: list[Error], explained: list[int]) -> list[Error]:
    """A known error explains those that led to it and those raised from it, but not one in its handler."""
    known = [number for number, error in enumerate(chain) if _holds(error.whole, explained)]
    if not known:
        return chain
    last = chain[known[-1]]
    later = chain[known[-1] + 1 :]
    return [one for one in later if "anotherexceptionoccurred" in passage.folded[last.position : one.position]]


def _weight(passage: Passage, aftermath: Aftermath, error: Error) -> Weight:
    if error.is_ignored or aftermath.was_outlived(error.position):
        return Weight.SURVIVED
    return Weight.CRASH if passage.last_frame(error.position) else Weight.LINE


def add_unknown_errors(
    passage: Passage, errors: list[Error], explained: list[int], dismissed: list[int], findings: Findings
) -> None:
    """`explained` holds the positions of causes, and `dismissed` those of after-effects, wrappers and signals."""
    aftermath = Aftermath(passage)
    chains = (_unexplained(passage, chain, explained) for chain in _chains(passage, errors))
    unknown = [rest for chain in chains if (rest := [error for error in chain if not _holds(error.head, dismissed)])]
    for first, *others in unknown[:_MOST] + unknown[_MOST:][-1:]:
        # The first of a chain is usually the cause, but may have been handled, so the last is shown as well.
        support = others[-1].position if others else first.thrown
        findings.add_unknown_error(_weight(passage, aftermath, first), passage.sighting(first.position, support))
    for line in [] if errors else find_alarms(passage):
        if not _holds(line, explained + dismissed) and not aftermath.was_outlived(line.start):
            findings.add_unknown_error(Weight.ALARM, passage.sighting(line.start))
