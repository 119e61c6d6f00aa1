"""A recording in a folder. Both files are JSON, so reading one runs nothing from it.

Events are appended to one file, and then the other is replaced, with their count. So a recording is whole at any
moment, and a list of events that is too short was damaged afterwards.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ddprepro import __version__, files
from ddprepro.errors import UsageError
from ddprepro.evidence.events import LoggedEvent, parse_json, read_event, read_stored_line, typed
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.protocol import FORMAT, Event, ProcessGroupInitialized, as_line
from ddprepro.text import one_line

SUMMARY = "recording.json"
LOG = "events.jsonl"
_MAX_BYTES = 64_000_000  # of either file; the probe's own limits allow half of that
_MAX_RANKS = 2**20


@dataclass(frozen=True)
class _Summary:
    recording: int  # the format
    ddprepro: str
    id: str  # also the log's first line, so that another recording's log cannot pass for it
    node: Node
    logged: int
    latest: list[dict[str, object]]  # events that later ones will replace


def _lines(events: Sequence[LoggedEvent[Event]]) -> list[dict[str, object]]:
    return [as_line(seen.event, seen.pid, seen.time) for seen in events]


def _in_use(folder: Path) -> UsageError:
    return UsageError(f"--record {folder} is not empty; give each run, and each node, a folder of its own")


def require_unused(folder: Path) -> None:
    try:
        real = folder.resolve()  # `absent/../used` does not exist, but creating it would reach `used`
        if real.exists() and (not real.is_dir() or any(real.iterdir())):
            raise _in_use(folder)
    except OSError as error:
        raise UsageError(f"cannot write --record {folder}: {error.strerror}") from None


class RecordingWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._logged = folder.absolute(), 0
        self._id = secrets.token_hex(8)
        require_unused(folder)
        try:
            folder.mkdir(files.PRIVATE_FOLDER, parents=True, exist_ok=True)
            with open(folder / LOG, "x", opener=files.open_private) as log:
                log.write(json.dumps({"id": self._id}) + "\n")
        except FileExistsError:  # another node has just taken it
            raise _in_use(folder) from None
        except OSError as error:
            raise UsageError(f"cannot write --record {folder}: {error.strerror}") from None

    def save(self, node: Node, logged: Sequence[LoggedEvent[Event]], latest: Sequence[LoggedEvent[Event]]) -> None:
        """`logged` is all the events so far. After a UsageError, the folder holds what the last save left."""
        try:
            with open(self._folder / LOG, "a", opener=files.open_private) as log:
                log.writelines(json.dumps(line, default=vars) + "\n" for line in _lines(logged[self._logged :]))
            self._logged = len(logged)
            summary = _Summary(FORMAT, __version__, self._id, node, self._logged, _lines(latest))
            files.replace_file(self._folder / SUMMARY, json.dumps(summary, default=vars) + "\n", private=True)
        except OSError as error:
            raise UsageError(f"cannot write in {self._folder}: {error.strerror}") from None


def _bytes_of(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("it is missing")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_BYTES // 10**6} MB")
    return path.read_bytes()


def _read_summary(folder: Path) -> _Summary:
    data = parse_json(_bytes_of(folder / SUMMARY))
    if isinstance(data, dict) and data.get("recording", FORMAT) != FORMAT:
        theirs = one_line(repr(data["recording"]), 40)
        raise UsageError(f"{folder} is a recording of format {theirs}, and this ddprepro reads format {FORMAT}")
    return typed(_Summary, data)


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return one_line(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": "))
    return "it is not JSON" if isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError) else str(error)


def _require_a_likely_size(node: Node, events: list[LoggedEvent[Event]]) -> None:
    """Missing ranks are listed."""
    waits = [*node.waits, *node.deadlock, *(wait for stall in node.stalls for wait in stall.waits)]
    sizes = [wait.world_size for wait in waits] + [log.world_size for log in node.calls.logs]
    sizes += [seen.event.world_size for seen in events if isinstance(seen.event, ProcessGroupInitialized)]
    if max(sizes, default=0) > _MAX_RANKS:
        raise ValueError(f"a world size is over the limit of {_MAX_RANKS:,}")


def read_recording(folder: Path) -> Recording:
    place = SUMMARY
    try:
        if not any((folder / name).exists() for name in (SUMMARY, LOG)):
            why = f"it has no {SUMMARY}" if folder.is_dir() else "it is not a folder"
            raise UsageError(f"{folder} is not a recording: {why}; give the folder that check --record wrote")
        summary = _read_summary(folder)
        summary.node.calls.require_whole()
        latest = list(map(read_event, summary.latest))
        place, logged = LOG, []
        first, *lines = _bytes_of(folder / LOG).splitlines() or [b""]
        if parse_json(first) != {"id": summary.id}:
            raise ValueError("it belongs to another recording")
        for number, line in enumerate(lines[: max(0, summary.logged)], 2):
            place = f"{LOG}, line {number}"
            logged.append(read_stored_line(line))
        if len(logged) != summary.logged:
            place = LOG
            raise ValueError(f"it has {len(logged)} of its {summary.logged} events")
        place, events = f"{SUMMARY} or {LOG}", [seen for seen in logged + latest if seen]
        _require_a_likely_size(summary.node, events)
    except OSError as error:
        raise UsageError(f"cannot read {folder / place}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the recording {folder} is damaged ({place}: {_describe(error)})") from None
    return Recording([summary.node], events)
