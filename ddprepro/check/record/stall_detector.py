"""Detecting that no rank makes progress, and keeping the states that the ranks had before any of them failed."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ddprepro.check.record.job_processes import is_alive
from ddprepro.evidence.model import RankState, Stall
from ddprepro.evidence.rank_states import is_waiting

_MIN_STALL_SECONDS = 5.0  # A timeout or a watchdog may end a stall long before --stall.
_STATE_DELAY_SECONDS = 2.0  # A failing rank takes a moment to exit, and its stack changes in that time.
_MAX_OPERATIONS_WHILE_FAILING = 2  # A failing rank may still run a few, such as a barrier in a `finally` block.
_MAX_SECONDS_BETWEEN_POLLS = 15.0  # A longer gap means that the job was suspended.
_MAX_STALLS = 8


class StallDetector:
    """A detector of stalls. Call `update` with the states of the ranks about twice a second.

    Progress is a rise in a rank's count of operations: collectives, transfers, batches, backward passes and steps.
    `with_details` adds to the states of a stall what is too slow to read at every poll.
    """

    def __init__(self, long_seconds: float, with_details: Callable[[list[RankState]], list[RankState]]) -> None:
        self.stalls: list[Stall] = []
        self._long_seconds = long_seconds
        self._with_details = with_details
        self._counts: dict[int, int] = {}  # operations, by process id
        self._progressed_at = self._polled_at = time.monotonic()
        self._recent_polls: deque[tuple[float, list[RankState]]] = deque()
        self._is_stalled = False  # True while the last of `stalls` is still being updated

    def update(self, states: list[RankState], is_ending: bool, is_transferring: bool) -> bool:
        """Process one poll, and return True if a stall has just become long."""
        now = time.monotonic()
        was_suspended = now - self._polled_at > _MAX_SECONDS_BETWEEN_POLLS
        self._polled_at = now
        counts = {state.pid: state.progress.moves for state in states}
        if was_suspended or is_transferring or not counts.items() <= self._counts.items():
            self._progressed_at = now
            self._counts = self._counts_of_live_ranks() | counts
            self._is_stalled = False
            self._recent_polls.clear()
            if self._has_recovered(counts):
                self._end_last_stall()
        if len(live_counts := self._counts_of_live_ranks()) < len(self._counts):
            if self._is_stalled or is_ending:
                return False
            self._counts = live_counts  # A rank has finished, or the job continues without it.
        if is_ending or not states:
            return False
        self._recent_polls.append((now, states))
        delay = min(_STATE_DELAY_SECONDS, self._long_seconds / 2)
        while len(self._recent_polls) > 1 and now - self._recent_polls[1][0] >= delay:
            self._recent_polls.popleft()
        return self._record_stall(now - self._progressed_at, self._recent_polls[0][1])

    def _counts_of_live_ranks(self) -> dict[int, int]:
        return {pid: count for pid, count in self._counts.items() if is_alive(pid)}

    def _has_recovered(self, counts: dict[int, int]) -> bool:
        """Return True if a rank has done more since the last stall than a failing rank would."""
        before = {state.pid: state.progress.moves for stall in self.stalls[-1:] for state in stall.waits}
        return any(count > before.get(pid, 0) + _MAX_OPERATIONS_WHILE_FAILING for pid, count in counts.items())

    def _has_moved(self, states: list[RankState]) -> bool:
        before = {(state.pid, state.progress.moves) for state in self.stalls[-1].waits}
        return any((state.pid, state.progress.moves) not in before for state in states)

    def _end_last_stall(self) -> None:
        """Mark the last stall as over if it was long, and forget it if it was short."""
        if self.stalls and not self.stalls[-1].is_over:
            last = self.stalls.pop()
            if last.is_long:
                self.stalls = [*self.stalls[-_MAX_STALLS:], replace(last, is_over=True)]

    def _record_stall(self, seconds: float, states: list[RankState]) -> bool:
        """Add or update the current stall, and return True if it has just become long.

        If no rank is waiting and the stacks keep changing, the ranks are doing work that is not counted. Such a stall
        does not become long.
        """
        if seconds < min(self._long_seconds, _MIN_STALL_SECONDS):
            return False
        if not self._is_stalled and self.stalls and not self.stalls[-1].is_over and not self._has_moved(states):
            self.stalls.pop()  # Only a pause of ddprepro, or traffic on a connection, lies between the two.
        elif not self._is_stalled:
            self._end_last_stall()
        was_long = self._is_stalled and self.stalls.pop().is_long
        is_idle = any(map(is_waiting, states)) or all(state.here_for >= self._long_seconds / 4 for state in states)
        is_long = was_long or (seconds >= self._long_seconds and is_idle)
        self.stalls.append(Stall(self._with_details(states), seconds, is_long))
        self._is_stalled = True
        return is_long and not was_long
