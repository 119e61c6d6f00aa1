"""Polling a running job for stalls and deadlocks, until the command exits or must be stopped."""

import functools
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ddprepro.check.record import scratch_folder
from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.check.record.deadlock_detector import SECONDS_TO_PROVE, DeadlockDetector, reason_not_to_kill
from ddprepro.check.record.options import RecordOptions
from ddprepro.check.record.ring_buffer_reader import RingBufferReader
from ddprepro.check.record.stall_detector import StallDetector
from ddprepro.check.record.stall_snapshot import StallSnapshot
from ddprepro.check.record.supervised_command import SupervisedCommand
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import all_ranks_blocked, describe_rank_states, has_every_rank, read_rank_states
from ddprepro.evidence.recording import JobEnding, Node
from ddprepro.probe.protocol import BLOCKED_MARK

_POLL_SECONDS = 0.5
_POLL_SECONDS_WHILE_BUSY = 1.0  # A busy rank writes a stack snapshot only this often.
_SECONDS_BEFORE_KILL_HINT = 2.0
_SECONDS_TO_RECOVER = 60.0  # If every rank is still alive this long after a deadlock, the job has recovered from it.


class JobMonitor:
    """The loop that polls the states of the ranks, prints notices, and decides when to stop the job."""

    def __init__(self, options: RecordOptions, scratch: Path, base: Path, notify: Callable[[str], None]) -> None:
        self._options = options
        self._scratch, self._base = scratch, base
        self._notify = notify
        cached_reader = functools.lru_cache(4096)(functools.partial(read_control_flow, base=base))
        self.rings = RingBufferReader(scratch, base, cached_reader)
        self.likely_cause: Callable[[], list[str]] = list
        self._deadlock_detector = DeadlockDetector(
            self.rings.new_groups_differ, self.rings.ranks_with_unmatched_collectives
        )
        self._snapshot = StallSnapshot(scratch, base, cached_reader)
        self._stall_detector = StallDetector(options.stall, self._snapshot.with_details)
        self._states: list[RankState] = []
        self.states_before_interruption: list[RankState] = []
        self._deadlock: list[RankState] = []
        self._poll_error: str | None = None
        self._started_at = self._deadlocked_at = time.monotonic()
        self._is_at_step_limit = False
        self._interrupted_at: float | None = None
        self._notices_sent: set[str] = set()

    def wait_for(self, command: SupervisedCommand, after_each_poll: Callable[[], None]) -> JobEnding | None:
        """Poll the job. Return the reason why it must be stopped, or None if the command exited by itself."""
        self._snapshot.supervisor_pid = command.supervisor_pid
        while True:
            all_busy = bool(self._states) and not any(state.still_for for state in self._states)
            has_exited = command.has_exited(within=_POLL_SECONDS_WHILE_BUSY if all_busy else _POLL_SECONDS)
            interrupted_at = command.last_signal_time(signal.SIGINT, signal.SIGTERM)
            if not interrupted_at or interrupted_at != self._interrupted_at:
                self._interrupted_at = interrupted_at
                self.states_before_interruption = self._states
            if has_exited:
                return None
            if interrupted_at and time.time() - interrupted_at > _SECONDS_BEFORE_KILL_HINT:
                self._notify_once(f"The command has not exited yet. To kill the job, run `kill -KILL {os.getpid()}`.")
            try:
                self._poll_ranks()
                after_each_poll()
            except Exception as error:  # If this were raised, it would stop the user's job.
                self._poll_error = f"{type(error).__name__}: {error}"
            if reason := self._reason_to_stop():
                return reason

    def with_observations(self, node: Node) -> Node:
        """Return a copy of the node with everything that has been observed so far."""
        return replace(
            node,
            interrupted_at=self._interrupted_at,
            waits=self._states or self.states_before_interruption,
            deadlock=self._deadlock,
            doubts=self._deadlock_detector.doubts,
            obstacles=list(self._deadlock_detector.obstacles.values()),
            evidence_lost=scratch_folder.why_evidence_was_lost(self._scratch),
            watch_fault=self._poll_error,
            stalls=list(self._stall_detector.stalls),
        )

    def _notify_once(self, headline: str, states: Sequence[RankState] = (), reasons: Sequence[str] = ()) -> None:
        """Print a notice, unless the same headline was already printed for the same locations of the ranks."""
        locations = describe_rank_states(list(states))
        text = "\n  ".join([f"ddprepro: {headline}", *locations])
        if text not in self._notices_sent:
            self._notices_sent.add(text)
            cause = [line for line in self.likely_cause() if line.strip() not in locations] if states else []
            self._notify("\n  ".join([text, *reasons, *cause]))

    def _poll_ranks(self) -> None:
        states = self._states = read_rank_states(self._scratch, self._base)
        scratch_folder.remove_old_stack_snapshots(self._scratch)
        detector = self._deadlock_detector
        detector.update(states)
        self._snapshot.last_states.update({state.rank: state for state in states})
        is_ending = bool(self._interrupted_at or self._is_at_step_limit)
        has_stalled = self._stall_detector.update(states, is_ending, detector.is_transferring)
        if detector.is_proved:
            self._deadlock = list(map(self._snapshot.with_control_flow, states))
            self._deadlocked_at = time.monotonic()
            if reason := self._reason_not_to_kill():
                reasons = [f"ddprepro does not kill the job, because {reason}."]
                self._notify_once("Deadlock: every rank is waiting for another rank.", states, reasons)
        elif self._deadlock and has_every_rank(states) and time.monotonic() - self._deadlocked_at > _SECONDS_TO_RECOVER:
            self._deadlock = []
        elif detector.doubts and all_ranks_blocked(states, SECONDS_TO_PROVE):
            reasons = [f"No deadlock is proved, because {doubt}." for doubt in detector.doubts]
            self._notify_once("Every rank on this node is waiting, but the job may still continue.", states, reasons)
        if has_stalled and not self._deadlock:
            headline = f"The ranks have made no progress for {self._options.stall:g} s, and the job is left running."
            self._notify_once(headline, self._stall_detector.stalls[-1].waits)

    def _reason_not_to_kill(self) -> str | None:
        return (
            reason_not_to_kill(self._states) if self._options.on_deadlock == "end" else "--on-deadlock=report was given"
        )

    def _reason_to_stop(self) -> JobEnding | None:
        if self._options.steps and scratch_folder.has_reached_step_limit(self._scratch):
            self._is_at_step_limit = True
            if scratch_folder.marked_processes(self._scratch, BLOCKED_MARK):
                return "steps"
        elif self._deadlock_detector.is_proved and not self._reason_not_to_kill():
            return "deadlock"
        return "timeout" if self._is_past_timeout() else None

    def _is_past_timeout(self) -> bool:
        return bool(self._options.timeout and time.monotonic() - self._started_at > self._options.timeout)

    def is_interrupted(self, command: SupervisedCommand) -> bool:
        """Return True if the user has asked to stop the job, with a signal or with --timeout."""
        return bool(command.last_signal_time(signal.SIGINT, signal.SIGTERM)) or self._is_past_timeout()
