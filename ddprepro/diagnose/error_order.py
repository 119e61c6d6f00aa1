"""Ordering the errors at the end of a launch, and leaving out those that cannot be its first failure."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.model import Occurrence


def may_precede(first: Occurrence, second: Occurrence) -> bool:
    """Return True if `first` may have happened before `second`. The order of lines in different files is unknown."""
    is_other_file = first.quote.source_index != second.quote.source_index
    return first.error_id != second.error_id and (is_other_file or first.quote < second.quote)


def precedes(first: ErrorEvent, second: ErrorEvent) -> bool:
    """Return True if both errors are in one file, and `first` comes before `second`."""
    return first.where.error_id[0] == second.where.error_id[0] and may_precede(first.where, second.where)


def first_of(errors: Iterable[ErrorEvent]) -> ErrorEvent | None:
    """Return the first of the most severe errors. Among copies of that error, prefer one that has a location."""
    ordered = sorted(errors, key=lambda error: (error.severity, error.where.quote))
    copies = [error for error in ordered if error.where.quote.text == ordered[0].where.quote.text]
    return min(copies, key=lambda error: not error.where.location, default=None)


def without_errors_after_stop(errors: list[ErrorEvent]) -> list[ErrorEvent]:
    """Leave out the errors that the processes raised after a person or a scheduler had stopped the job."""
    stop = next((error for error in errors if error.is_outside_stop), None)
    return [error for error in errors if error.severity == Severity.REPORTED or not (stop and precedes(stop, error))]


def without_damaged_copies(errors: list[ErrorEvent]) -> list[ErrorEvent]:
    """Leave out each unknown error that has the type and the place of a matched one.

    Ranks that have no label may write into each other's lines, so that only some copies of a message can be matched.
    """
    matched_types = defaultdict(set)
    for error in errors:
        if error.kind == "cause":
            matched_types[error.where.location, error.severity].add(_exception_type(error))

    def is_copy(error: ErrorEvent) -> bool:
        names = matched_types[error.where.location, error.severity]
        return (
            error.kind == "unknown"
            and error.where.rank is None
            and any(name in _exception_type(error) for name in names)
        )

    return [error for error in errors if not is_copy(error)]


def _exception_type(error: ErrorEvent) -> str:
    return error.where.error_text.partition(":")[0].strip()


def _with_caught_startup_errors(errors: list[ErrorEvent]) -> list[ErrorEvent]:
    """Mark as caught the errors without a rank that come before an independent error with one.

    torch labels a rank's uncaught exceptions only after init_process_group, which needs every rank to be alive.
    """
    labelled = (error for error in errors if error.is_new_failure and error.where.rank is not None and not error.exit)
    first = next(labelled, None)

    def was_caught(error: ErrorEvent) -> bool:
        is_in_script = "in <module>" in error.where.frames_text and "in spawn_main" not in error.where.frames_text
        is_unlabelled = error.may_be_cause and error.where.rank is None
        return bool(first and is_in_script and is_unlabelled and precedes(error, first))

    return [replace(error, severity=Severity.CAUGHT) if was_caught(error) else error for error in errors]


def without_handled_errors(errors: list[ErrorEvent]) -> tuple[list[ErrorEvent], ErrorEvent | None]:
    """Leave out the errors that did not end a process, if there is an independent error or a signal that did.

    A message without a traceback stays if it is a certain match, or comes before a signal. Native code prints these.
    Also return the first of the errors that were left out, because it may be related.
    """
    errors = _with_caught_startup_errors(errors)
    fatal = [error for error in errors if error.is_new_failure and error.kind != "interrupt"]
    fatal = [error for error in fatal if error.exit or error.severity == Severity.FATAL]
    if not fatal:
        return errors, None
    fatal_ids = {error.item.id for error in fatal if error.item}
    kept: list[ErrorEvent] = []
    handled: list[ErrorEvent] = []
    for error in errors:
        is_copy = error.item and error.item.id in fatal_ids
        is_doubtful = error.severity == Severity.PRINTED and error.confidence != "certain"
        is_doubtful &= not fatal[0].exit and precedes(error, fatal[0])
        is_handled = error.may_be_cause and (is_doubtful or error.severity in (Severity.CAUGHT, Severity.WARNING))
        (handled if is_handled and not is_copy else kept).append(error)
    texts = {error.where.quote.text for error in fatal}
    earlier = [error for error in handled if error.severity != Severity.WARNING and precedes(error, fatal[0])]
    return kept, first_of(error for error in earlier if error.where.quote.text not in texts)
