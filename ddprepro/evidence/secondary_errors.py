"""Recognising secondary errors: exceptions that are only the result of another failure, such as a lost connection."""

from ddprepro.catalog.evaluate_signature import match_exception
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import built_in_known_errors
from ddprepro.evidence.model import RaisedException


def known_secondary_error(raised: RaisedException, role: str) -> KnownError | None:
    """Return the built-in known error that marks an exception as a secondary error or a wrapper, if there is one.

    A "possible" match is not enough, because the exception may then be the root cause. It counts only in a process
    whose role is the known error's `certain_in`.
    """
    for known_error in built_in_known_errors():
        record = known_error.record
        if record.kind in ("after_effect", "wrapper"):
            confidence = match_exception(
                record.signature, raised.formatted_frames(), f"{raised.type}: {raised.message}"
            )
            if confidence and (confidence != "possible" or role == record.certain_in):
                return known_error
    return None
