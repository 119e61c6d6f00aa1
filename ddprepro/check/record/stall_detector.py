"""Noticing that no rank makes progress, and keeping the picture from before anything came of it."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import psutil

from ddprepro.evidence.model import RankState, Stall
from ddprepro.evidence.rank_states import is_waiting

_SECONDS_WORTH_KEEPING = 5.0  # a time-out or a watchdog may end a stall well before --stall
_SECONDS_OF_LAG = 2.0  # a rank that gives up takes a moment to die, and is elsewhere meanwhile
_LAST_MOVES = 2  # that a rank may make while it fails, such as a barrier in a `finally`
_LONGEST_GAP = 15.0  # between looks; after a longer one, the job was suspended
_MAX_STALLS = 8


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Stalls:
    """Give it the ranks' places about twice a second. `complete` adds to them what is too dear to read each time."""

    def __init__(self, limit: float, complete: Callable[[list[RankState]], list[RankState]]) -> None:
        self.found: list[Stall] = []
        self._limit, self._complete = limit, complete
        self._moves: dict[int, int] = {}  # by process
        self._moved_at = self._looked_at = time.monotonic()
        self._recent: deque[tuple[float, list[RankState]]] = deque()
        self._is_current = False  # the last that was found is still being updated

    def update(self, waits: list[RankState], is_ending: bool, is_transferring: bool) -> bool:
        """Whether a stall has just become long."""
        now = time.monotonic()
        was_suspended, self._looked_at = now - self._looked_at > _LONGEST_GAP, now
        moves = {wait.pid: wait.progress.moves for wait in waits}
        if was_suspended or is_transferring or not moves.items() <= self._moves.items():
            self._moved_at, self._moves, self._is_current = now, self._living() | moves, False
            self._recent.clear()
            self._note_recovery(moves)
        if len(self._living()) < len(self._moves):
            if self._is_current or is_ending:
                return False
            self._moves = self._living()  # it has finished, or the job goes on without it
        if is_ending or not waits:
            return False
        self._recent.append((now, waits))
        while len(self._recent) > 1 and now - self._recent[1][0] >= min(_SECONDS_OF_LAG, self._limit / 2):
            self._recent.popleft()
        return self._keep(now - self._moved_at, self._recent[0][1])

    def _living(self) -> dict[int, int]:
        return {pid: moves for pid, moves in self._moves.items() if is_alive(pid)}

    def _note_recovery(self, moves: dict[int, int]) -> None:
        if self.found and not self.found[-1].is_over:
            before = {wait.pid: wait.progress.moves for wait in self.found[-1].waits}
            if any(count > before.get(pid, 0) + _LAST_MOVES for pid, count in moves.items()):
                self._close()

    def _close(self) -> None:
        last = self.found.pop()
        if last.is_long:
            self.found = [*self.found[-_MAX_STALLS:], replace(last, is_over=True)]

    def _keep(self, seconds: float, waits: list[RankState]) -> bool:
        if seconds < min(self._limit, _SECONDS_WORTH_KEEPING):
            return False
        if self.found and not self._is_current and not self.found[-1].is_over:
            self._close()
        was_long = self._is_current and self.found.pop().is_long
        # Ranks that all move about, with none waiting, are at some work that is not counted.
        is_idle = any(map(is_waiting, waits)) or all(wait.here_for >= self._limit / 4 for wait in waits)
        is_long = was_long or (seconds >= self._limit and is_idle)
        self.found.append(Stall(self._complete(waits), seconds, is_long))
        self._is_current = True
        return is_long and not was_long
