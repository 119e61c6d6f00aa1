"""The probe's lines, as typed events."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from ddprepro.probe.protocol import EVENT_CLASSES, Event, ModelEvent, ModelId
from ddprepro.text import printable

T = TypeVar("T")
E = TypeVar("E", bound=Event, covariant=True)


@dataclass(frozen=True)
class LoggedEvent(Generic[E]):
    """An event, and the process that it came from."""

    event: E
    pid: int
    time: float  # by its own host's clock
    node: int = 0

    @property
    def origin(self) -> tuple[int, int]:
        return self.node, self.pid


@dataclass(frozen=True)
class _Line:
    event: str
    pid: int
    time: float
    facts: dict[str, Any]


_adapter: Any = functools.cache(TypeAdapter)


def typed(kind: type[T], data: object) -> T:
    """Raises pydantic's ValidationError, which is a ValueError."""
    adapter: TypeAdapter[T] = _adapter(kind)
    return adapter.validate_python(data)


def _tidied(value: object) -> object:
    if isinstance(value, list):
        return list(map(_tidied, value))
    return printable(value) if isinstance(value, str) else value


def parse_json(text: bytes, base: Path | None = None) -> Any:
    """With every string printable, and relative names for the files under `base`."""

    def tidy(table: dict[str, Any]) -> dict[str, object]:
        if base and isinstance(table.get("file"), str):
            table["file"] = table["file"].removeprefix(f"{base}/")
        return {key: _tidied(value) for key, value in table.items()}

    return json.loads(text, object_hook=tidy)


def read_event(data: object) -> LoggedEvent[Event] | None:
    """None for a kind that a later release has added."""
    line = typed(_Line, data)
    return (
        LoggedEvent(typed(EVENT_CLASSES[line.event], line.facts), line.pid, line.time)
        if line.event in EVENT_CLASSES
        else None
    )


_OF_A_MODEL = re.compile(rb'{"event": ("\w+"), "pid": (\d+), "time": (\d+\.\d+), "facts": {"ddp": ({[^{}]*})')


@functools.lru_cache(2048)
def _read_without_its_rank(kind: bytes, rest: bytes) -> LoggedEvent[Event] | None:
    anyone = b'"pid": 0, "time": 0, "facts": {"ddp": {"number": 0, "rank": 0, "group": []}'
    return read_event(parse_json(b'{"event": %b, %b%b' % (kind, anyone, rest)))


@functools.lru_cache(64)
def _read_model(text: bytes) -> ModelId:
    return typed(ModelId, parse_json(text))


def read_stored_line(line: bytes) -> LoggedEvent[Event] | None:
    """Sound ranks write the same of a model, so thousands of them share one reading of it."""
    head = _OF_A_MODEL.match(line)
    shared = _read_without_its_rank(head[1], line[head.end() :]) if head else None
    if head and shared and isinstance(shared.event, ModelEvent):
        return LoggedEvent(replace(shared.event, ddp=_read_model(head[4])), int(head[2]), float(head[3]))
    return read_event(parse_json(line))


class EventLog:
    """One of the probe's logs, which may still be growing."""

    def __init__(self, path: Path, base: Path) -> None:
        self._path, self._base, self._offset = path, base, 0

    def new_events(self) -> Iterator[LoggedEvent[Event]]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written
                    return
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # a full disk can spoil a line
                    if seen := read_event(parse_json(line, self._base)):
                        yield seen


def read_published(path: Path, base: Path | None = None) -> Any:
    try:
        return parse_json(path.read_bytes(), base)
    except (OSError, ValueError):
        return None
