"""Proving that no rank can be released by a call. That they are motionless is not enough."""

import time
from collections.abc import Callable, Iterator

import psutil

from ddprepro.check.record.tcp_connections import Connection, leaving_the_job, read_connections
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import all_ranks_blocked, has_every_rank, is_deadlock
from ddprepro.text import name_ranks, one_line

SECONDS_TO_PROVE = 9.0  # from the first sample of a rank at rest, which may come a second after it stopped
_SECONDS_BEFORE_A_CLOSE_LOOK = 2.0
_QUIET_LOOKS = 8
_RUN_NATIVE_CODE = ("backward", "DDP.forward")
_SECONDS_BETWEEN_ROUTINE_LOOKS = 10.0


def _obstacles_in(wait: RankState) -> Iterator[tuple[str, str]]:
    """What could release this rank, or hide its progress: a kind, and its description."""
    rank, progress = f"rank {wait.rank}", wait.progress
    if progress.accelerated:
        yield "device", f"{rank} uses a GPU, whose work and transfers cannot be seen"
    if progress.other_backend:
        yield "backend", f"{rank} uses a backend whose transfers cannot be seen"
    if wait.threads:
        yield "thread", f"{rank} has another thread that could make a call: {one_line(', '.join(wait.threads))}"


def reprieve(waits: list[RankState]) -> str | None:
    """Why a job in a deadlock may yet finish: torch ends a wait with an error in the end, and some jobs expect that."""
    if any(wait.progress.short_timeout for wait in waits):
        return "the job has set a time-out of its own, and may survive it"
    if any(wait.progress.restarts_left > 0 for wait in waits):
        return "torchrun will restart the job after the process group's time-out"
    return None


class DeadlockDetector:
    """Give it the ranks' places about twice a second."""

    def __init__(
        self, new_groups_differ: Callable[[], bool], ranks_with_unmatched_calls: Callable[[], set[int]]
    ) -> None:
        self.is_complete = self.bytes_move = False
        self._new_groups_differ = new_groups_differ
        self._ranks_with_unmatched_calls = ranks_with_unmatched_calls
        self.doubts: list[str] = []  # about the present wait
        self.obstacles: dict[str, str] = {}  # by kind, from the whole run
        self._quiet_looks = 0
        self._connections: set[Connection] = set()
        self._looked_at = 0.0

    def update(self, waits: list[RankState]) -> None:
        self.is_complete = self.bytes_move = False
        obstacles = dict(found for wait in reversed(waits) for found in _obstacles_in(wait))
        self.obstacles = obstacles | self.obstacles
        self.doubts = list(obstacles.values())
        waiting = all_ranks_blocked(waits, _SECONDS_BEFORE_A_CLOSE_LOOK)
        # A routine look only serves the summary, which must not say that a deadlock would have been proved.
        is_due = not self.obstacles and time.monotonic() - self._looked_at > _SECONDS_BETWEEN_ROUTINE_LOOKS
        if not obstacles and (waiting or (is_due and has_every_rank(waits))):
            self.doubts += self._look_at_connections(waits)
        if waiting and any(wait.call == "new_group" for wait in waits) and not self._new_groups_differ():
            self.doubts.append("a group is being made, through a store that may be slow")
        if waiting:
            self.doubts += self._look_for_unfinished_calls(waits)
        self._quiet_looks = self._quiet_looks + 1 if waiting and not self.doubts else 0
        self.is_complete = self._quiet_looks >= _QUIET_LOOKS and is_deadlock(waits, SECONDS_TO_PROVE)

    def _look_for_unfinished_calls(self, waits: list[RankState]) -> Iterator[str]:
        """A backward pass or a forward pass runs native code, which may be waiting for anything."""
        unproved = {wait.rank for wait in waits if wait.call in _RUN_NATIVE_CODE and not wait.progress.unfinished}
        if unproved and (ranks := unproved - self._ranks_with_unmatched_calls()):
            yield f"no collective is known to be unfinished on {name_ranks(ranks)}, so native code may be at work there"

    def _look_at_connections(self, waits: list[RankState]) -> Iterator[str]:
        earlier, self._looked_at = self._connections, time.monotonic()
        try:
            self._connections = read_connections({wait.rank: wait.pid for wait in waits})
        except (OSError, psutil.Error):
            yield "the ranks' connections cannot be read"
            return
        if outside := leaving_the_job(self._connections):
            doubt = f"rank {min(outside)[0]} is connected to a process that is not one of the ranks"
            if outside & leaving_the_job(earlier):  # and so it is not just being opened or closed
                self.obstacles.setdefault("peer", doubt)
            yield doubt
        if self._connections != earlier or any(connection.unsent for connection in self._connections):
            self.bytes_move = self._connections != earlier and bool(earlier)
            yield "bytes are moving between the ranks"
