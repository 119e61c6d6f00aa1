"""Writing a recording to a folder, and reading it back. Both of its files are JSON, so reading them runs no code.

A save first appends the new events to the log. It then replaces the summary, which holds the number of events. So a
recording is valid at every moment, and a log with too few events must have been damaged later.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ddprepro import __version__, files
from ddprepro.errors import UsageError
from ddprepro.evidence import events
from ddprepro.evidence.events import LoggedEvent, parse_json, validate_as
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.protocol import FORMAT, Event, ProcessGroupInitialized, as_line
from ddprepro.text import one_line

SUMMARY_FILE = "recording.json"
EVENTS_FILE = "events.jsonl"
_MAX_FILE_BYTES = 64_000_000  # The probe's own limits allow about half of this.
_MAX_WORLD_SIZE = 2**20
_FOLDER_IN_USE = "--record {} is not empty; use a new or empty folder for each run and each node"


@dataclass(frozen=True)
class _RecordingSummary:
    """The contents of recording.json."""

    recording: int  # the version of the format
    ddprepro: str  # the version of ddprepro
    id: str  # also in the first line of the log, so that the log of another recording is detected
    node: Node
    logged: int  # the number of events in the log
    latest: list[dict[str, object]]  # events that are not in the log, because later ones will replace them


def _as_lines(logged_events: Sequence[LoggedEvent[Event]]) -> list[dict[str, object]]:
    return [as_line(logged.event, logged.pid, logged.time) for logged in logged_events]


def require_empty_folder(folder: Path) -> None:
    """Raise UsageError unless the folder is empty or does not exist."""
    try:
        resolved = folder.resolve()  # `absent/../used` does not exist, but creating it would write in `used`.
        if resolved.exists() and (not resolved.is_dir() or any(resolved.iterdir())):
            raise UsageError(_FOLDER_IN_USE.format(folder))
    except OSError as error:
        raise UsageError(f"cannot write --record {folder}: {error.strerror}") from None


class RecordingWriter:
    """A writer that creates the folder of a recording and keeps it up to date."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._saved_count = 0
        self._id = secrets.token_hex(8)
        require_empty_folder(folder)
        try:
            folder.mkdir(files.PRIVATE_FOLDER, parents=True, exist_ok=True)
            with open(folder / EVENTS_FILE, "x", opener=files.open_private) as log:
                log.write(json.dumps({"id": self._id}) + "\n")
        except FileExistsError:  # Another node has just started to write here.
            raise UsageError(_FOLDER_IN_USE.format(folder)) from None
        except OSError as error:
            raise UsageError(f"cannot write --record {folder}: {error.strerror}") from None

    def save(self, node: Node, logged: Sequence[LoggedEvent[Event]], latest: Sequence[LoggedEvent[Event]]) -> None:
        """Update the recording. `logged` holds all events so far. After a UsageError, the last save is still valid."""
        try:
            with open(self._folder / EVENTS_FILE, "a", opener=files.open_private) as log:
                log.writelines(json.dumps(line, default=vars) + "\n" for line in _as_lines(logged[self._saved_count :]))
            self._saved_count = len(logged)
            summary = _RecordingSummary(FORMAT, __version__, self._id, node, len(logged), _as_lines(latest))
            files.replace_file(self._folder / SUMMARY_FILE, json.dumps(summary, default=vars) + "\n", private=True)
        except OSError as error:
            raise UsageError(f"cannot write in {self._folder}: {error.strerror}") from None


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("the file is missing")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"the file is over the limit of {_MAX_FILE_BYTES // 10**6} MB")
    return path.read_bytes()


def _read_summary(folder: Path) -> _RecordingSummary:
    data = parse_json(_read_file(folder / SUMMARY_FILE))
    if isinstance(data, dict) and data.get("recording", FORMAT) != FORMAT:
        version = one_line(repr(data["recording"]), 40)
        raise UsageError(f"{folder} is a recording of format {version}, but this ddprepro reads only format {FORMAT}")
    return validate_as(_RecordingSummary, data)


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return events.describe_validation_error(error)
    return "it is not JSON" if isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError) else str(error)


def _require_plausible_world_size(recording: Recording) -> None:
    """Reject a huge world size, because the analysis builds a list of the ranks that are missing."""
    node = recording.nodes[0]
    states = [*node.waits, *node.deadlock, *(state for stall in node.stalls for state in stall.waits)]
    sizes = [state.world_size for state in states] + [log.world_size for log in node.calls.logs]
    sizes += [init.world_size for init in recording.events_of(ProcessGroupInitialized)]
    if max(sizes, default=0) > _MAX_WORLD_SIZE:
        raise ValueError(f"a world size is over the limit of {_MAX_WORLD_SIZE:,}")


def read_recording(folder: Path) -> Recording:
    """Read one node's recording. If it is damaged, raise a UsageError that says where."""
    location = SUMMARY_FILE
    try:
        if not any((folder / name).exists() for name in (SUMMARY_FILE, EVENTS_FILE)):
            reason = f"it has no {SUMMARY_FILE}" if folder.is_dir() else "it is not a folder"
            raise UsageError(f"{folder} is not a recording: {reason}; give the folder that check --record wrote")
        summary = _read_summary(folder)
        summary.node.calls.validate()
        latest = list(map(events.read_event, summary.latest))
        location = EVENTS_FILE
        header, *lines = _read_file(folder / EVENTS_FILE).splitlines() or [b""]
        if parse_json(header) != {"id": summary.id}:
            raise ValueError("the file belongs to another recording")
        logged = []
        for line_number, line in enumerate(lines[: max(0, summary.logged)], 2):
            location = f"{EVENTS_FILE}, line {line_number}"
            logged.append(events.read_stored_line(line))
        if len(logged) != summary.logged:
            location = EVENTS_FILE
            raise ValueError(f"the file has {len(logged)} of its {summary.logged} events")
        location = f"{SUMMARY_FILE} or {EVENTS_FILE}"
        recording = Recording([summary.node], [event for event in logged + latest if event])
        _require_plausible_world_size(recording)
    except OSError as error:
        raise UsageError(f"cannot read {folder / location}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the recording {folder} is damaged ({location}: {_describe_error(error)})") from None
    return recording
