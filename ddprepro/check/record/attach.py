"""Making a Recording of a job that is already running. The job is only read: it is never paused or signalled."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ddprepro.check.record import attach_progress, py_spy
from ddprepro.check.record.attach_progress import Activity, KernelCounters, classify_activity, read_counters
from ddprepro.check.record.attach_verdict import judge_job
from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.check.record.rank_discovery import LocalRanks, find_ranks
from ddprepro.check.record.tcp_connections import TcpConnection, read_connections
from ddprepro.errors import UsageError
from ddprepro.evidence.model import RankState, Stall
from ddprepro.evidence.rank_states import IN_DATALOADER, rank_state_from_stack
from ddprepro.evidence.recording import Node, Recording
from ddprepro.masking import Masker
from ddprepro.probe.protocol import Progress
from ddprepro.text import one_line

_WATCH_SECONDS = 5.0
_MAX_WATCH_SECONDS_ON_GPU = 20.0  # The work of a GPU cannot be seen, so the watch must be longer than a step.
_SECONDS_BETWEEN_ROUNDS = 0.1
_START_TIME_TOLERANCE_SECONDS = 2.0  # The start time of a process is rounded.
_MIN_ROUNDS = 2
_MAX_WORKER_STACKS = 16  # for all ranks together


@dataclass
class _WatchedRank:
    """The process of one rank, with the stack snapshots that have been taken of it."""

    rank: int
    process: psutil.Process
    base: Path
    counters_at_start: KernelCounters
    snapshots: list[py_spy.Snapshot] = field(default_factory=list)
    read_error: str = ""

    def take_snapshot(self) -> None:
        try:
            with_variables = attach_progress.uses_gpu(self.process.pid)
            self.snapshots.append(py_spy.take_snapshot(self.process.pid, self.base, with_variables))
        except py_spy.StackUnavailable as error:
            self.read_error = str(error).rstrip(".")

    def counters_if_alive(self) -> KernelCounters | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.status() != psutil.STATUS_ZOMBIE:
                return read_counters(self.process)
        return None

    def state_and_activity(self, world_size: int, seconds: float, now: KernelCounters) -> tuple[RankState, Activity]:
        """Return the state that the rank's most common stack shows, and what the rank did while it was watched."""
        stack = attach_progress.most_common_stack([snapshot.stack for snapshot in self.snapshots])
        state = rank_state_from_stack(stack, self.rank, world_size, self.process.pid)
        progress = Progress(accelerated=attach_progress.uses_gpu(self.process.pid))
        control_flow = read_control_flow(state.stack, self.base)
        state = replace(state, still_for=seconds, progress=progress, surroundings=control_flow)
        increase = now.since(self.counters_at_start)
        state = replace(state, waits_for_device=attach_progress.waits_for_device(state, stack, increase, self.base))
        return state, classify_activity(state, self.snapshots, increase, self.base)

    def remarks(self, file: str) -> Iterator[str]:
        """Yield a remark if the rank is suspended, and another if the source file that it is in has changed."""
        with contextlib.suppress(OSError, psutil.Error):
            if self.process.status() == psutil.STATUS_STOPPED:
                yield f"Rank {self.rank} is suspended. To resume it, run `kill -CONT {self.process.pid}`."
            if (self.base / file).stat().st_mtime > self.process.create_time() + _START_TIME_TOLERANCE_SECONDS:
                yield f"The file {file} has changed since the job started, so the source lines shown may be wrong."


def _permission_error(pid: int) -> UsageError:
    sudo_hint = "" if os.geteuid() == 0 else f'run: sudo env "PATH=$PATH" ddprepro attach {pid}; '
    return UsageError(
        f"attach needs ptrace permission to read process {pid}; {sudo_hint}in a container, add the capability with "
        "docker run --cap-add SYS_PTRACE; or start the job under ddprepro check, which needs no permission"
    )


@contextlib.contextmanager
def _reading_process(pid: int) -> Iterator[psutil.Process]:
    """Yield a process. Raise a UsageError if it has exited or may not be read, also during the block."""
    if pid <= 0 or pid >= 2**31:
        raise UsageError(f"{pid} is not a process id")
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)
        yield process
    except psutil.NoSuchProcess:
        raise UsageError(f"there is no process {pid}; it has exited, or is on another node or in a container") from None
    except (psutil.AccessDenied, PermissionError):
        raise _permission_error(pid) from None


def _connections(ranks: LocalRanks) -> frozenset[TcpConnection]:
    with contextlib.suppress(OSError, psutil.Error):
        return frozenset(read_connections({rank: process.pid for rank, process in ranks.processes.items()}))
    return frozenset()


def _take_snapshots(ranks: LocalRanks, watched_ranks: list[_WatchedRank]) -> bool:
    """Take stack snapshots for a few seconds. Return True if data kept moving between the ranks."""
    tcp_snapshots: list[frozenset[TcpConnection]] = []
    started_at = time.monotonic()

    def has_time() -> bool:
        return len(tcp_snapshots) < _MIN_ROUNDS or time.monotonic() - started_at < _WATCH_SECONDS

    while has_time():
        for watched in watched_ranks:
            if has_time():
                watched.take_snapshot()
        tcp_snapshots.append(_connections(ranks))
        time.sleep(_SECONDS_BETWEEN_ROUNDS)
    return len(set(tcp_snapshots)) > _MIN_ROUNDS


def _with_worker_stacks(states: list[RankState], watched_ranks: list[_WatchedRank]) -> list[RankState]:
    """Add the stacks of the DataLoader workers to the first two ranks that are waiting for a batch."""
    bases = {watched.rank: watched.base for watched in watched_ranks}
    loading = [state for state in states if state.inside == IN_DATALOADER][:2]
    stacks = {}
    for state in loading:
        stacks[state.rank] = py_spy.worker_stacks(state.pid, bases[state.rank], _MAX_WORKER_STACKS // len(loading))
    return [replace(state, workers=stacks.get(state.rank, [])) for state in states]


def _fill_in_node(
    node: Node, ranks: LocalRanks, watched_ranks: list[_WatchedRank], seconds: float, is_transferring: bool
) -> None:
    """Add the ranks' states to the node, with a stall if no rank made progress."""
    activities = {}
    for watched in watched_ranks:
        if not (counters := watched.counters_if_alive()):
            node.remarks.append(f"Rank {watched.rank} exited while ddprepro was watching it.")
        elif not watched.snapshots:
            node.remarks.append(f"The stack of rank {watched.rank} could not be read: {watched.read_error}.")
        else:
            state, activities[watched.rank] = watched.state_and_activity(ranks.world_size, seconds, counters)
            node.waits.append(state)
            node.remarks.extend(watched.remarks(state.frame.file))
    if node.waits and not ranks.are_numbered:
        pids = ", ".join(str(state.pid) for state in node.waits)
        node.remarks.append(
            "The real rank numbers are unknown, and ranks on other nodes were not checked. "
            f"The ranks shown are numbered in the order in which they started (processes {pids})."
        )
    if node.waits and not is_transferring:
        verdict = judge_job(node.waits, activities, seconds)
        node.remarks.extend(filter(None, [verdict.remark]))
        node.undecided_ranks.extend(verdict.undecided_ranks)
        if verdict.has_stalled:
            node.stalls.append(Stall(_with_worker_stacks(node.waits, watched_ranks), seconds, is_long=True))


def _observe_job(process: psutil.Process, masker: Masker) -> Node:
    """Watch the ranks of the job that a process belongs to. The result has a stall if no rank made progress."""
    ranks = find_ranks(process)
    command = [one_line(word) for word in masker.command(process.cmdline())]
    watched_ranks = []
    for rank, rank_process in sorted(ranks.processes.items()):
        with contextlib.suppress(psutil.NoSuchProcess):
            watched_ranks.append(
                _WatchedRank(rank, rank_process, Path(rank_process.cwd()), read_counters(rank_process))
            )
    started_at = time.monotonic()
    while True:
        is_transferring = _take_snapshots(ranks, watched_ranks)
        node, seconds = Node("attached", socket.gethostname(), command), time.monotonic() - started_at
        _fill_in_node(node, ranks, watched_ranks, seconds, is_transferring)
        if not node.waits:
            reason = node.remarks[0] if node.remarks else "The job has exited."
            raise UsageError(f"no rank of process {process.pid} could be read. {reason}")
        may_be_a_long_step = (node.stalls or node.undecided_ranks) and any(
            state.waits_for_device for state in node.waits
        )
        if not may_be_a_long_step or seconds >= _MAX_WATCH_SECONDS_ON_GPU:
            return node


def job_masker(pid: int) -> Masker:
    """Return a Masker that knows the secrets in the command and the environment of a process."""
    with _reading_process(pid) as process:
        return Masker(process.cmdline(), process.environ())


def attach(pid: int) -> Recording:
    """Record a running job, given the process id of its launcher or of any rank."""
    masker = job_masker(pid)  # This fails early if the process may not be read.
    with _reading_process(pid) as process:
        return Recording([masker.fields(_observe_job(process, masker))])
