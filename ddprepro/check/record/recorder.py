"""Collecting the probe's data from the scratch folder, and saving it in the --record folder while the job runs.

The probe itself writes only to the scratch folder, so a slow or full disk under --record cannot affect the job.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.check.record.collective_log_reader import read_collectives
from ddprepro.check.record.scratch_and_sources import JobFiles
from ddprepro.errors import UsageError
from ddprepro.evidence.collectives import CollectiveTable
from ddprepro.evidence.events import EventLog, LoggedEvent, read_event, read_json_file
from ddprepro.evidence.recording import Node, Recording
from ddprepro.evidence.storage import RecordingWriter
from ddprepro.masking import Masker
from ddprepro.probe.protocol import EVENTS, MEASUREMENTS, Event

_MAX_SECONDS_BETWEEN_SAVES = 5.0


@dataclass
class Recorder:
    """A collector of one job's events and collectives. It masks the secrets in them."""

    files: JobFiles
    record_folder: Path | None
    masker: Masker
    notify: Callable[[str], None]
    write_error: str | None = None

    def __post_init__(self) -> None:
        self._writer = RecordingWriter(self.record_folder) if self.record_folder else None
        self._logs = [EventLog(self.files.scratch / name, self.files.base) for name in (EVENTS, MEASUREMENTS)]
        self._logged: list[LoggedEvent[Event]] = []
        self._latest: list[LoggedEvent[Event]] = []
        self._collectives = CollectiveTable()
        self._saved_at = self._collectives_read_at = 0.0
        self._has_saved_deadlock = False

    def _read_logs(self) -> bool:
        """Read the new events in the probe's logs, and return True if there were any."""
        count = len(self._logged)
        for log in self._logs:
            self._logged += map(self.masker.fields, log.new_events())
        return len(self._logged) > count

    def _read_latest(self, with_collectives: bool) -> None:
        """Read the data that the ranks keep overwriting: their latest events and, optionally, their collectives."""
        events: list[LoggedEvent[Event]] = []
        for path in sorted(self.files.scratch.glob("*.latest")):
            with contextlib.suppress(ValueError):
                events += filter(None, map(read_event, read_json_file(path, self.files.base) or []))
        self._latest = self.masker.fields(events)
        if with_collectives:
            self._collectives = self.masker.fields(read_collectives(self.files))
            self._collectives_read_at = time.monotonic()

    def save(self, node: Node) -> None:
        """Write what has been read so far to the --record folder. After an error, tell the user and save no more."""
        self._saved_at = time.monotonic()
        self._has_saved_deadlock = bool(node.deadlock)
        try:
            if self._writer:
                self._writer.save(self._node_to_store(node), self._logged, self._latest)
        except UsageError as error:
            self._writer = None
            self.write_error = f"the recording is incomplete: {error}"
            self.notify(f"ddprepro: {self.write_error}")

    def save_if_due(self, node: Node) -> None:
        """Update the --record folder if there is new data, or if the last save was a while ago."""
        if self._writer:
            has_changed = self._read_logs() or bool(node.deadlock) != self._has_saved_deadlock
            if has_changed or time.monotonic() - self._saved_at > _MAX_SECONDS_BETWEEN_SAVES:
                collectives_are_old = time.monotonic() - self._collectives_read_at > _MAX_SECONDS_BETWEEN_SAVES
                self._read_latest(with_collectives=bool(node.deadlock) or collectives_are_old)
                self.save(node)

    def read_all(self, node: Node) -> Recording:
        """Read everything that the probe has written so far, and return it as a recording."""
        self._read_logs()
        self._read_latest(with_collectives=True)
        return self.recording(node)

    def recording(self, node: Node) -> Recording:
        """Return a recording of what has been read, without reading any more."""
        return Recording([self._node_to_store(node)], self._logged + self._latest)

    def _node_to_store(self, node: Node) -> Node:
        return replace(self.masker.fields(node), calls=self._collectives)
