"""Finds the frames in recorded data. Each holds the text that its line had when the job ran."""

import re
from collections.abc import Collection, Iterable
from dataclasses import is_dataclass
from functools import cache
from typing import get_args, get_type_hints

from ddprepro.probe.protocol import Frame


def split_location(location: str) -> tuple[str, int]:
    """Return the file and the line of a `Frame.location`, such as "train.py:27". The line is 0 if it has none."""
    match = re.fullmatch(r"(?s)(.*)(?::|, line )([0-9]{1,9})", location)
    return (match[1], int(match[2])) if match else (location, 0)


def _may_hold_frames(annotation: object) -> bool:
    if isinstance(annotation, type) and is_dataclass(annotation):
        return annotation is Frame or bool(_fields_with_frames(annotation))
    return any(map(_may_hold_frames, get_args(annotation)))


@cache
def _fields_with_frames(record_class: type) -> list[str]:
    """Return the fields whose types can hold a frame. The others, such as checksums, are most of a recording."""
    hints = get_type_hints(record_class) if is_dataclass(record_class) else {}
    return [name for name, annotation in hints.items() if _may_hold_frames(annotation)]


def frames_in(records: Iterable[object], files: Collection[str]) -> list[Frame]:
    """Return one frame for each line of these files that occurs at any depth in the dataclasses, lists and dicts."""
    found: dict[tuple[str, int], Frame] = {}
    pending = list(records) if files else []
    while pending:
        record = pending.pop()
        if isinstance(record, Frame):
            if record.file in files:
                found[record.file, record.line] = record
        elif isinstance(record, list | dict):
            pending += record.values() if isinstance(record, dict) else record
        else:
            record_class: type = type(record)
            pending += (getattr(record, name) for name in _fields_with_frames(record_class))
    return [found[key] for key in sorted(found)]
