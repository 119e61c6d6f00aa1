"""Gathering the probe's events, and keeping them in the user's folder as the job goes.

The probe itself only writes to scratch space, so a slow or a full disk under --record cannot reach the job.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ddprepro.check.record.ring_buffer_reader import RingReader
from ddprepro.errors import UsageError
from ddprepro.evidence.collectives import CollectiveTable
from ddprepro.evidence.events import EventLog, LoggedEvent, read_event, read_published
from ddprepro.evidence.recording import Node, Recording
from ddprepro.evidence.storage import RecordingWriter
from ddprepro.masking import Masker
from ddprepro.probe.protocol import EVENTS, MEASUREMENTS, Event

_SECONDS_BETWEEN_QUIET_SAVES = 5.0


class Recorder:
    def __init__(
        self,
        scratch: Path,
        base: Path,
        keep_in: Path | None,
        rings: RingReader,
        masker: Masker,
        notify: Callable[[str], None],
    ) -> None:
        self._masker = masker
        self._rings, self._calls, self._calls_read_at = rings, CollectiveTable(), 0.0
        self.problem: str | None = None
        self._scratch, self._base, self._notify = scratch, base, notify
        self._writer = RecordingWriter(keep_in) if keep_in else None
        self._logs = [EventLog(scratch / name, base) for name in (EVENTS, MEASUREMENTS)]
        self._logged: list[LoggedEvent[Event]] = []
        self._latest: list[LoggedEvent[Event]] = []
        self._saved_at = 0.0
        self._saved_deadlock = False

    def _read_logs(self) -> bool:
        """Whether there was anything new."""
        before = len(self._logged)
        for log in self._logs:
            self._logged += map(self._masker.fields, log.new_events())
        return len(self._logged) > before

    def _read_latest(self) -> None:
        self._latest = []
        for path in sorted(self._scratch.glob("*.latest")):
            with contextlib.suppress(ValueError):
                self._latest += filter(None, map(read_event, read_published(path, self._base) or []))
        self._latest = self._masker.fields(self._latest)

    def _read_calls(self) -> None:
        self._calls, self._calls_read_at = self._masker.fields(self._rings.read()), time.monotonic()

    def _save(self, node: Node) -> None:
        self._saved_at, self._saved_deadlock = time.monotonic(), bool(node.deadlock)
        try:
            if self._writer:
                self._writer.save(self._stored(node), self._logged, self._latest)
        except UsageError as error:
            self._writer, self.problem = None, f"the recording stops short: {error}"
            self._notify(f"ddprepro: {self.problem}")

    def keep_up(self, node: Node) -> None:
        if self._writer:
            has_news = self._read_logs() or bool(node.deadlock) != self._saved_deadlock
            if has_news or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_QUIET_SAVES:
                self._read_latest()
                if node.deadlock or time.monotonic() - self._calls_read_at > _SECONDS_BETWEEN_QUIET_SAVES:
                    self._read_calls()
                self._save(node)

    def so_far(self, node: Node) -> Recording:
        self._read_logs()
        self._read_latest()
        self._read_calls()
        return self._recording(node)

    def stop_reading(self, node: Node) -> None:
        self.so_far(node)
        self._save(node)

    def finish(self, node: Node) -> Recording:
        self._save(node)
        return self._recording(node)

    def _recording(self, node: Node) -> Recording:
        return Recording([self._stored(node)], self._logged + self._latest)

    def _stored(self, node: Node) -> Node:
        return replace(self._masker.fields(node), calls=self._calls)
