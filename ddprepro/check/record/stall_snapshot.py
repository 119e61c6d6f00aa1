"""Completing the picture of a stall with what the ranks' own samples lack."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from ddprepro.check.record import py_spy
from ddprepro.check.record.rank_discovery import launched_ranks
from ddprepro.errors import UsageError
from ddprepro.evidence.model import ControlFlow, RankState
from ddprepro.evidence.rank_states import LOADER, rank_state_from_stack, read_workers
from ddprepro.probe.protocol import Frame

_SECONDS_BETWEEN_SEARCHES = 10.0
_MAX_READ = 8


class StallSnapshot:
    def __init__(self, folder: Path, base: Path, surroundings: Callable[[tuple[Frame, ...]], ControlFlow]) -> None:
        self.launcher = 0
        self._folder, self._base, self._surroundings = folder, base, surroundings
        self._last: dict[int, RankState] = {}  # by rank
        self._silent: list[RankState] = []
        self._searched_at = 0.0

    def note(self, waits: list[RankState]) -> None:
        self._last.update({wait.rank: wait for wait in waits})

    def with_surroundings(self, wait: RankState) -> RankState:
        return replace(wait, surroundings=self._surroundings(tuple(wait.stack)))

    def complete(self, waits: list[RankState]) -> list[RankState]:
        seen, workers = {wait.rank for wait in waits}, read_workers(self._folder, self._base)
        if len(seen) < waits[0].world_size and time.monotonic() - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            self._silent, self._searched_at = self._read_the_silent(seen, waits[0].world_size), time.monotonic()
        waits = [*waits, *(wait for wait in self._silent if wait.rank not in seen and psutil.pid_exists(wait.pid))]
        waits = [replace(wait, workers=workers.get(wait.pid, [])) if wait.inside == LOADER else wait for wait in waits]
        return sorted(map(self.with_surroundings, waits), key=lambda wait: wait.rank)

    def _read_the_silent(self, seen: set[int], world_size: int) -> list[RankState]:
        """A rank takes no samples before init_process_group, or while native code holds the GIL."""
        pids = {rank: wait.pid for rank, wait in self._last.items() if psutil.pid_exists(wait.pid)}
        with contextlib.suppress(psutil.Error):
            pids = {rank: one.pid for rank, one in launched_ranks(psutil.Process(self.launcher)).items()} | pids
        found = []
        for rank in sorted(pids.keys() - seen)[:_MAX_READ]:
            with contextlib.suppress(py_spy.NoStack, UsageError):
                wait = rank_state_from_stack(py_spy.main_stack(pids[rank], self._base), rank, world_size, pids[rank])
                found.append(replace(wait, progress=self._last.get(rank, wait).progress))
        return found
