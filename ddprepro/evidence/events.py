"""Parsing the JSON lines that the probe writes into typed events."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from ddprepro.probe.protocol import EVENT_CLASSES, Event, ModelEvent, ModelId
from ddprepro.text import one_line, printable

T = TypeVar("T")
EventT = TypeVar("EventT", bound=Event, covariant=True)
_MODEL_EVENT_START = re.compile(rb'{"event": ("\w+"), "pid": (\d+), "time": (\d+\.\d+), "facts": {"ddp": ({[^{}]*})')
_type_adapter: Any = functools.cache(TypeAdapter)


@dataclass(frozen=True)
class LoggedEvent(Generic[EventT]):
    """An event, with the process that logged it and the time."""

    event: EventT
    pid: int
    time: float  # by the clock of its node
    node: int = 0

    @property
    def process_key(self) -> tuple[int, int]:
        """The node and the process id, which together identify the process that logged the event."""
        return self.node, self.pid


@dataclass(frozen=True)
class _LogLine:
    """One line of an event log. `event` is a key of EVENT_CLASSES, and `facts` holds the fields of that class."""

    event: str
    pid: int
    time: float
    facts: dict[str, Any]


def validate_as(target_type: type[T], data: object) -> T:
    """Convert parsed JSON to the given type. Raise pydantic's ValidationError, a ValueError, if it does not fit."""
    adapter: TypeAdapter[T] = _type_adapter(target_type)
    return adapter.validate_python(data)


def describe_validation_error(error: ValidationError) -> str:
    """Return one line that names the first invalid field and says what is wrong with it."""
    problem = error.errors()[0]
    return one_line(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": "))


def _make_printable(value: object) -> object:
    if isinstance(value, list):
        return list(map(_make_printable, value))
    return printable(value) if isinstance(value, str) else value


def parse_json(text: bytes, base: Path | None = None) -> Any:
    """Parse JSON, make every string safe to print, and make the paths of files under `base` relative to it."""

    def clean_object(fields: dict[str, Any]) -> dict[str, object]:
        if base and isinstance(fields.get("file"), str):
            fields["file"] = fields["file"].removeprefix(f"{base}/")
        return {key: _make_printable(value) for key, value in fields.items()}

    return json.loads(text, object_hook=clean_object)


def read_event(data: object) -> LoggedEvent[Event] | None:
    """Convert a parsed log line to an event. Return None for a type of event that a later release has added."""
    line = validate_as(_LogLine, data)
    event_class = EVENT_CLASSES.get(line.event)
    return LoggedEvent(validate_as(event_class, line.facts), line.pid, line.time) if event_class else None


@functools.lru_cache(2048)
def _read_event_without_rank(event_name: bytes, other_fields: bytes) -> LoggedEvent[Event] | None:
    placeholders = b'"pid": 0, "time": 0, "facts": {"ddp": {"number": 0, "rank": 0, "group": []}'
    return read_event(parse_json(b'{"event": %b, %b%b' % (event_name, placeholders, other_fields)))


@functools.lru_cache(64)
def _read_model_id(text: bytes) -> ModelId:
    return validate_as(ModelId, parse_json(text))


def read_stored_line(line: bytes) -> LoggedEvent[Event] | None:
    """Parse one line of a recording's event log.

    Healthy ranks log identical data about a model, apart from the process id, the time and the rank. That data is
    parsed once and shared, which saves time and memory in a job with thousands of ranks.
    """
    start = _MODEL_EVENT_START.match(line)
    shared = _read_event_without_rank(start[1], line[start.end() :]) if start else None
    if start and shared and isinstance(shared.event, ModelEvent):
        return LoggedEvent(replace(shared.event, ddp=_read_model_id(start[4])), int(start[2]), float(start[3]))
    return read_event(parse_json(line))


@dataclass
class EventLog:
    """A reader of one event log, to which the probe may still be appending."""

    path: Path
    base: Path
    _offset: int = 0

    def new_events(self) -> Iterator[LoggedEvent[Event]]:
        """Yield the events that were logged since the previous call."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # The probe is still writing this line.
                    return
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # A full disk can corrupt a line.
                    if logged := read_event(parse_json(line, self.base)):
                        yield logged


def read_json_file(path: Path, base: Path | None = None) -> Any:
    """Parse a JSON file that the probe wrote. Return None if it is missing or invalid."""
    with contextlib.suppress(OSError, ValueError):
        return parse_json(path.read_bytes(), base)
    return None
