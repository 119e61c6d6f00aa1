"""Collecting the errors in a window of a log that no signature matched."""

from collections.abc import Iterator

from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.parsers.exceptions import LoggedError, find_error_lines
from ddprepro.diagnose.parsers.severity import error_event
from ddprepro.diagnose.reading.log_window import LogWindow

_MAX_CHAINS_PER_WINDOW = 64  # at each end of the window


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


def find_unmatched_errors(
    window: LogWindow, errors: list[LoggedError], causes: list[int], symptoms: list[int]
) -> Iterator[ErrorEvent]:
    """Yield the window's errors that are neither causes nor symptoms.

    `causes` has the positions of matched causes. `symptoms` has those of secondary errors, wrappers and process exits.
    The first error of a chain is usually the cause. It may have been handled, though, so the last is quoted with it.
    """
    chains = []
    for chain in _exception_chains(window, errors):
        unexplained = _unexplained_errors(window, chain, causes)
        if unmatched := [error for error in unexplained if not _contains_any(error.headline, symptoms)]:
            chains.append(unmatched)
    for first, *others in chains[:_MAX_CHAINS_PER_WINDOW] + chains[_MAX_CHAINS_PER_WINDOW:][-_MAX_CHAINS_PER_WINDOW:]:
        support = others[-1].position if others else first.cpp_type_position
        yield error_event(window, first, first.position, support)
    explained = {
        window.line_start(position) for position in (*causes, *symptoms, *(error.position for error in errors))
    }
    for line in find_error_lines(window):
        if window.line_start(line.start) not in explained and not any(line.start in error.span for error in errors):
            yield ErrorEvent(window.occurrence(line.start), Severity.ERROR_LINE)
