"""Proving a deadlock: every rank is blocked in a distributed call, and nothing is left that could unblock one.

A "doubt" is a reason why blocked ranks may still continue. An "obstacle" is a lasting doubt, such as the use of a GPU.
Both are lower-case clauses, which messages put after "because".
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import psutil

from ddprepro.check.record.tcp_connections import TcpConnection, external_connections, read_connections
from ddprepro.evidence.collectives import CollectiveHistory, CollectiveTable
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import all_ranks_blocked, has_every_rank, is_deadlock
from ddprepro.probe.protocol import NEW_GROUP
from ddprepro.text import format_ranks, one_line

SECONDS_TO_PROVE = 9.0  # counted from a rank's first idle stack snapshot, which may come a second after it blocked
_MIN_BLOCKED_SECONDS = 2.0  # After this time, the connections are read at every poll.
_MIN_POLLS_WITHOUT_DOUBT = 8
_CALLS_WITH_NATIVE_CODE = ("backward", "DDP.forward")
_SECONDS_BETWEEN_ROUTINE_READS = 10.0


def _obstacles_of(state: RankState) -> Iterator[tuple[str, str]]:
    """Yield a category and a description for each thing that could unblock this rank or hide its progress."""
    if state.progress.accelerated:
        yield "device", f"rank {state.rank} uses a GPU, whose work and transfers ddprepro cannot observe"
    if state.progress.other_backend:
        yield "backend", f"rank {state.rank} uses a backend whose transfers ddprepro cannot observe"
    if state.threads:
        threads = one_line(", ".join(state.threads))
        yield "thread", f"rank {state.rank} has another thread that could make a distributed call ({threads})"


def _last_digest(history: CollectiveHistory) -> bytes:
    """Return the checksum of all the collectives that a rank has made in one process group."""
    return history.digests[-1:].tobytes()


def _new_groups_differ(table: CollectiveTable) -> bool:
    """Return True if the ranks have not all made the same calls of `new_group`."""
    digests = {log.rank: _last_digest(CollectiveHistory(log, table)) for log in table.logs if log.name == NEW_GROUP}
    return len({digests.get(log.rank) for log in table.logs}) > 1


def _ranks_with_unmatched_collectives(table: CollectiveTable) -> Iterator[int]:
    """Yield the ranks that have made a collective which another rank of the same process group has not made."""
    histories_by_group = defaultdict(list)
    for log in table.logs:
        histories_by_group[log.job, log.name, tuple(log.members)].append(CollectiveHistory(log, table))
    for histories in histories_by_group.values():
        positions = {(history.count, _last_digest(history)) for history in histories}
        for history in histories:
            is_peer_missing = len(histories) < (len(history.log.members) or history.log.world_size)
            other_positions = positions - {(history.count, _last_digest(history))}
            if history.count and (is_peer_missing or any(count <= history.count for count, _ in other_positions)):
                yield history.rank


def reason_not_to_kill(states: list[RankState]) -> str | None:
    """Return the reason not to kill a deadlocked job, if there is one.

    torch raises an error when a collective times out, and some jobs expect that error and recover from it.
    """
    if any(state.progress.short_timeout for state in states):
        return "the job has set its own timeout, and may recover when it expires"
    if any(state.progress.restarts_left > 0 for state in states):
        return "torchrun will restart the job after the process group times out"
    return None


@dataclass
class DeadlockDetector:
    """A detector that proves deadlocks. Call `update` with the states of the ranks about twice a second."""

    read_collectives: Callable[[], CollectiveTable]
    is_proved: bool = False  # True while a deadlock is proved
    is_transferring: bool = False  # True if data moved between the ranks since the connections were last read
    doubts: list[str] = field(default_factory=list)  # at the latest poll
    obstacles: dict[str, str] = field(default_factory=dict)  # the first of each category in the whole job
    _polls_without_doubt: int = 0
    _connections: set[TcpConnection] = field(default_factory=set)
    _connections_read_at: float = 0.0

    def update(self, states: list[RankState]) -> None:
        """Decide from the latest states whether a deadlock is proved.

        The connections are also read now and then while the job makes progress. That only serves the summary, which
        must not claim that a deadlock would have been detected in a job with a peer outside it.
        """
        self.is_proved = self.is_transferring = False
        obstacles = dict(obstacle for state in reversed(states) for obstacle in _obstacles_of(state))
        self.obstacles = obstacles | self.obstacles
        self.doubts = list(obstacles.values())
        all_blocked = all_ranks_blocked(states, _MIN_BLOCKED_SECONDS)
        is_due = not self.obstacles and time.monotonic() - self._connections_read_at > _SECONDS_BETWEEN_ROUTINE_READS
        if not obstacles and (all_blocked or (is_due and has_every_rank(states))):
            self.doubts += self._doubts_from_connections(states)
        if all_blocked:
            for doubt in self._doubts_from_calls(states):
                self.doubts.append(doubt)
                if all_ranks_blocked(states, SECONDS_TO_PROVE):  # The doubt has prevented a proof.
                    self.obstacles.setdefault("call", doubt)
        self._polls_without_doubt = self._polls_without_doubt + 1 if all_blocked and not self.doubts else 0
        if self._polls_without_doubt >= _MIN_POLLS_WITHOUT_DOUBT:
            self.is_proved = is_deadlock(states, SECONDS_TO_PROVE)

    def _doubts_from_calls(self, states: list[RankState]) -> Iterator[str]:
        """Yield a doubt for calls that may be waiting for something other than a rank.

        `new_group` waits for the store. A forward or backward pass runs native code, which may wait for anything.
        """
        if any(state.call == "new_group" for state in states) and not _new_groups_differ(self.read_collectives()):
            yield "new_group is creating a process group, and the store that it uses may be slow"
        in_native_code = [state for state in states if state.call in _CALLS_WITH_NATIVE_CODE]
        ranks = {state.rank for state in in_native_code if not state.progress.unfinished}
        if ranks and (ranks := ranks - set(_ranks_with_unmatched_collectives(self.read_collectives()))):
            yield f"no collective is known to be unfinished on {format_ranks(ranks)}, where native code may be running"

    def _doubts_from_connections(self, states: list[RankState]) -> Iterator[str]:
        previous = self._connections
        self._connections_read_at = time.monotonic()
        try:
            self._connections = read_connections({state.rank: state.pid for state in states})
        except (OSError, psutil.Error):
            yield "the ranks' TCP connections cannot be read"
            return
        if external := external_connections(self._connections):
            doubt = f"rank {min(external)[0]} is connected to a process that is not one of the ranks"
            if external & external_connections(previous):  # It was seen twice, so it is not just opening or closing.
                self.obstacles.setdefault("peer", doubt)
            yield doubt
        if self._connections != previous or any(connection.unsent_bytes for connection in self._connections):
            self.is_transferring = self._connections != previous and bool(previous)
            yield "data is still being transferred between the ranks"
