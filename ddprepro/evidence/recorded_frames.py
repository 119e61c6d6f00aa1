"""Finds the frames in recorded data. Each holds the text that its line had when the job ran."""

from collections.abc import Collection, Iterable
from dataclasses import is_dataclass

from ddprepro.probe.protocol import Frame


def file_of(location: str) -> str:
    """Return the file of a location, such as "train.py" for "train.py:27". It is the inverse of `Frame.location`."""
    return location.rstrip("0123456789").removesuffix(":").removesuffix(", line ")


def frames_in(records: Iterable[object], files: Collection[str]) -> list[Frame]:
    """Return one frame for each line of these files that occurs at any depth in the dataclasses, lists and dicts."""
    found: dict[tuple[str, int], Frame] = {}
    pending = list(records) if files else []
    while pending:
        record = pending.pop()
        if isinstance(record, Frame):
            if record.file in files:
                found[record.file, record.line] = record
        elif isinstance(record, list):
            pending += [] if record and isinstance(record[0], int | float | str) else record
        elif isinstance(record, dict):
            pending += record.values()
        elif not isinstance(record, int | float | str | None) and is_dataclass(record):
            pending += vars(record).values()
    return [found[key] for key in sorted(found)]
