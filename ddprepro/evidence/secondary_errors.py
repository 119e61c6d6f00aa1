"""Whether an exception only follows from another failure, by the catalog's entries."""

from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.phrases import confidence_in
from ddprepro.catalog.selection import built_in_known_errors
from ddprepro.evidence.model import RaisedException


def known_secondary_error(raised: RaisedException, role: str) -> KnownError | None:
    """The entry that says so, if any. Where its signature says only `possible`, the exception may be the cause."""
    for entry in built_in_known_errors():
        if entry.record.kind in ("after_effect", "wrapper"):
            confidence = confidence_in(entry.record.signature, raised.route(), f"{raised.type}: {raised.message}")
            if confidence and (confidence != "possible" or role == entry.record.certain_in):
                return entry
    return None
