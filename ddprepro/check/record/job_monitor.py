"""Watching the user's command until it is over, or is to be ended."""

import functools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ddprepro.check.record.control_flow import surroundings
from ddprepro.check.record.deadlock_detector import SECONDS_TO_PROVE, DeadlockDetector, reprieve
from ddprepro.check.record.options import Request
from ddprepro.check.record.ring_buffer_reader import RingReader
from ddprepro.check.record.scratch_folder import (
    has_reached_its_steps,
    marked_processes,
    remove_old_stacks,
    why_evidence_was_lost,
)
from ddprepro.check.record.stall_detector import Stalls
from ddprepro.check.record.stall_snapshot import StallSnapshot
from ddprepro.check.record.supervised_command import Command
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import all_ranks_blocked, describe_rank_states, has_every_rank, read_rank_states
from ddprepro.evidence.recording import Ending, Node
from ddprepro.probe.protocol import BLOCKED_MARK

_POLL_SECONDS = 0.5
_POLL_SECONDS_WHILE_MOVING = 1.0  # ranks that move say where they are no more often than this
_SECONDS_BEFORE_A_HINT = 2.0
_SECONDS_TO_RECOVER = 60.0  # ranks that all outlive a deadlock by this long were not undone by it


class Watch:
    def __init__(self, request: Request, folder: Path, base: Path, notify: Callable[[str], None]) -> None:
        read_source = functools.lru_cache(4096)(functools.partial(surroundings, base=base))
        self.rings = RingReader(folder, base, read_source)
        self.proof = DeadlockDetector(self.rings.new_groups_differ, self.rings.ranks_with_unmatched_calls)
        self.likely_cause: Callable[[], list[str]] = list
        self._picture = StallSnapshot(folder, base, read_source)
        self._stalls = Stalls(request.stall, self._picture.complete)
        self.waits: list[RankState] = []
        self.waits_before_interruption: list[RankState] = []
        self.deadlock: list[RankState] = []
        self.fault: str | None = None
        self._request, self._folder, self._base, self._notify = request, folder, base, notify
        self._started = self._deadlocked_at = time.monotonic()
        self._is_at_limit = False
        self._interrupted_at: float | None = None
        self._said: set[str] = set()

    def wait_for(self, command: Command, after_each_look: Callable[[], None]) -> Ending | None:
        """Why the job is to be ended, or None once it has ended by itself."""
        self._picture.launcher = command.pid
        while True:
            all_move = bool(self.waits) and not any(wait.still_for for wait in self.waits)
            is_over = command.is_over(within=_POLL_SECONDS_WHILE_MOVING if all_move else _POLL_SECONDS)
            interrupted_at = command.last_signalled(signal.SIGINT, signal.SIGTERM)
            if not interrupted_at or interrupted_at != self._interrupted_at:
                self._interrupted_at, self.waits_before_interruption = interrupted_at, self.waits
            if is_over:
                return None
            if interrupted_at and time.time() - interrupted_at > _SECONDS_BEFORE_A_HINT:
                self._say_once(f"waiting for the command; to force an end: kill -KILL {os.getpid()}", [], [])
            try:
                self._look_at_ranks()
                after_each_look()
            except Exception as error:  # raising would end the user's job
                self.fault = f"{type(error).__name__}: {error}"
            if reason := self._reason_to_end():
                return reason

    def describe(self, node: Node) -> Node:
        """With what has been seen so far."""
        return replace(
            node,
            interrupted_at=self._interrupted_at,
            waits=self.waits or self.waits_before_interruption,
            deadlock=self.deadlock,
            doubts=self.proof.doubts,
            obstacles=list(self.proof.obstacles.values()),
            evidence_lost=why_evidence_was_lost(self._folder),
            watch_fault=self.fault,
            stalls=list(self._stalls.found),
        )

    def _say_once(self, headline: str, waits: list[RankState], reasons: list[str]) -> None:
        places = describe_rank_states(waits)
        text = "\n  ".join([f"ddprepro: {headline}", *places])
        if text not in self._said:
            self._said.add(text)
            cause = [line for line in self.likely_cause() if line.strip() not in places] if waits else []
            self._notify("\n  ".join([text, *reasons, *cause]))

    def _look_at_ranks(self) -> None:
        waits = self.waits = read_rank_states(self._folder, self._base)
        remove_old_stacks(self._folder)
        self.proof.update(waits)
        self._picture.note(waits)
        has_stalled = self._stalls.update(waits, bool(self._interrupted_at or self._is_at_limit), self.proof.bytes_move)
        if self.proof.is_complete:
            self.deadlock, self._deadlocked_at = list(map(self._picture.with_surroundings, waits)), time.monotonic()
            if reason := self._reason_to_spare():
                self._say_once("every rank waits for another, and the job is left running:", waits, [reason])
        elif self.deadlock and has_every_rank(waits) and time.monotonic() - self._deadlocked_at > _SECONDS_TO_RECOVER:
            self.deadlock = []
        elif self.proof.doubts and all_ranks_blocked(waits, SECONDS_TO_PROVE):
            self._say_once("every rank here is waiting, but may yet go on:", waits, self.proof.doubts)
        if has_stalled and not self.deadlock:
            headline = f"no progress for {self._request.stall:g} s, and the job is left running:"
            self._say_once(headline, self._stalls.found[-1].waits, [])

    def _reason_to_spare(self) -> str | None:
        return reprieve(self.waits) if self._request.on_deadlock == "end" else "--on-deadlock is report"

    def _reason_to_end(self) -> Ending | None:
        if self._request.steps and has_reached_its_steps(self._folder):
            self._is_at_limit = True
            if marked_processes(self._folder, BLOCKED_MARK):
                return "steps"
        elif self.proof.is_complete and not self._reason_to_spare():
            return "deadlock"
        return "timeout" if self._is_past_timeout() else None

    def _is_past_timeout(self) -> bool:
        return bool(self._request.timeout and time.monotonic() - self._started > self._request.timeout)

    def is_interrupted(self, command: Command) -> bool:
        """Return True if the user has asked for an end, by a signal or by --timeout."""
        return bool(command.last_signalled(signal.SIGINT, signal.SIGTERM)) or self._is_past_timeout()
