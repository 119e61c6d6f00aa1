"""Adding to the rank states of a stall what the probe's stack snapshots do not have."""

import contextlib
import time
from dataclasses import dataclass, field, replace

import psutil

from ddprepro.check.record.py_spy import StackUnavailable, take_snapshot
from ddprepro.check.record.rank_discovery import rank_pids_under
from ddprepro.check.record.scratch_and_sources import JobFiles
from ddprepro.errors import UsageError
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import IN_DATALOADER, rank_state_from_stack, read_worker_stacks

_SECONDS_BETWEEN_PY_SPY_RUNS = 10.0
_MAX_PY_SPY_RANKS = 8


@dataclass
class StallDetails:
    """A reader of the details of a stall: control flow, stacks of DataLoader workers, and ranks with no snapshot."""

    files: JobFiles
    supervisor_pid: int
    last_states: dict[int, RankState] = field(default_factory=dict)  # the last that the probe wrote, by rank
    _py_spy_states: list[RankState] = field(default_factory=list)
    _py_spy_ran_at: float = 0.0

    def with_control_flow(self, state: RankState) -> RankState:
        return replace(state, surroundings=self.files.control_flow_of(tuple(state.stack)))

    def with_details(self, states: list[RankState]) -> list[RankState]:
        """Return the states with all details, together with the states of missing ranks, ordered by rank."""
        ranks = {state.rank for state in states}
        workers = read_worker_stacks(self.files.scratch, self.files.base)
        if len(ranks) < states[0].world_size and time.monotonic() - self._py_spy_ran_at > _SECONDS_BETWEEN_PY_SPY_RUNS:
            self._py_spy_states = self._read_missing_ranks(ranks, states[0].world_size)
            self._py_spy_ran_at = time.monotonic()
        missing = [state for state in self._py_spy_states if state.rank not in ranks and psutil.pid_exists(state.pid)]
        return [
            replace(state, workers=workers.get(state.pid, [])) if state.inside == IN_DATALOADER else state
            for state in sorted(map(self.with_control_flow, states + missing), key=lambda state: state.rank)
        ]

    def _read_missing_ranks(self, known_ranks: set[int], world_size: int) -> list[RankState]:
        """Read with py-spy the ranks that have no stack snapshot.

        A rank writes no snapshot before init_process_group, or while native code holds the GIL.
        """
        pids = rank_pids_under(self.supervisor_pid)
        pids |= {rank: state.pid for rank, state in self.last_states.items() if psutil.pid_exists(state.pid)}
        states = []
        for rank in sorted(pids.keys() - known_ranks)[:_MAX_PY_SPY_RANKS]:
            with contextlib.suppress(StackUnavailable, PermissionError, UsageError):
                stack = take_snapshot(pids[rank], self.files.base).stack
                state = rank_state_from_stack(stack, rank, world_size, pids[rank])
                states.append(replace(state, progress=self.last_states.get(rank, state).progress))
        return states
