"""Whether an exception only follows from another failure, by the catalog's entries."""

from ddprepro.catalog.known_error import Entry
from ddprepro.catalog.phrases import confidence_in
from ddprepro.catalog.selection import built_in_entries
from ddprepro.evidence.model import Raised


def after_effect_entry(raised: Raised, role: str) -> Entry | None:
    """The entry that says so, if any. Where its signature says only `possible`, the exception may be the cause."""
    for entry in built_in_entries():
        if entry.record.kind in ("after_effect", "wrapper"):
            confidence = confidence_in(entry.record.signature, raised.route(), f"{raised.type}: {raised.message}")
            if confidence and (confidence != "possible" or role == entry.record.certain_in):
                return entry
    return None
