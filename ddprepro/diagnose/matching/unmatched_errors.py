"""Collecting the errors in a window of a log that no signature matched."""

from ddprepro.diagnose.matching.collected_errors import ErrorSeverity, Observations
from ddprepro.diagnose.parsers.exceptions import LoggedError, find_error_lines
from ddprepro.diagnose.parsers.job_continued import job_continued_after
from ddprepro.diagnose.reading.log_window import LogWindow

_MAX_CHAINS_PER_WINDOW = 64  # the last chain is kept as well


def _contains_any(span: range, positions: list[int]) -> bool:
    return any(position in span for position in positions)


def _exception_chains(window: LogWindow, errors: list[LoggedError]) -> list[list[LoggedError]]:
    """Group the exceptions that Python chained: each was raised from the one before it, or while handling it."""
    chains: dict[tuple[bool, int], list[LoggedError]] = {}
    for error in errors:
        has_frames = bool(window.last_frame(error.position))
        start = window.traceback_at(error.position).start if has_frames else error.position
        chains.setdefault((has_frames, start), []).append(error)
    return list(chains.values())


def _unexplained_errors(window: LogWindow, chain: list[LoggedError], causes: list[int]) -> list[LoggedError]:
    """Return the errors of a chain that no matched cause explains.

    A matched error explains the errors that led to it, and those that were raised from it. It does not explain a new
    error in its exception handler.
    """
    matched = [index for index, error in enumerate(chain) if _contains_any(error.span, causes)]
    if not matched:
        return chain
    last, *later = chain[matched[-1] :]
    return [error for error in later if "anotherexceptionoccurred" in window.normalized[last.position : error.position]]


def _severity(window: LogWindow, error: LoggedError) -> ErrorSeverity:
    if error.is_ignored or job_continued_after(window, error.position):
        return ErrorSeverity.SURVIVED
    return ErrorSeverity.WITH_TRACEBACK if window.last_frame(error.position) else ErrorSeverity.WITHOUT_TRACEBACK


def add_unmatched_errors(
    window: LogWindow, errors: list[LoggedError], causes: list[int], symptoms: list[int], observations: Observations
) -> None:
    """Record the window's errors that are neither causes nor symptoms.

    `causes` has the positions of matched causes. `symptoms` has those of secondary errors, wrappers and process exits.
    The first error of a chain is usually the cause. It may have been handled, though, so the last is quoted with it.
    """
    chains = []
    for chain in _exception_chains(window, errors):
        unexplained = _unexplained_errors(window, chain, causes)
        if unmatched := [error for error in unexplained if not _contains_any(error.headline, symptoms)]:
            chains.append(unmatched)
    for first, *others in chains[:_MAX_CHAINS_PER_WINDOW] + chains[_MAX_CHAINS_PER_WINDOW:][-1:]:
        support = others[-1].position if others else first.cpp_type_position
        observations.add_unmatched(_severity(window, first), window.occurrence(first.position, support, first.span))
    for line in [] if errors else find_error_lines(window):
        if not _contains_any(line, causes + symptoms) and not job_continued_after(window, line.start):
            observations.add_unmatched(ErrorSeverity.ERROR_LINE, window.occurrence(line.start))
