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
from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.check.record.rank_discovery import LocalRanks, find_ranks
from ddprepro.check.record.tcp_connections import TcpConnection, read_connections
from ddprepro.errors import UsageError
from ddprepro.evidence.model import RankState, Stall
from ddprepro.evidence.rank_states import IN_DATALOADER, is_waiting, rank_state_from_stack
from ddprepro.evidence.recording import Node, Recording
from ddprepro.masking import Masker
from ddprepro.probe.protocol import Frame, Progress
from ddprepro.text import format_ranks, one_line

_WATCH_SECONDS = 5.0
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
    stacks: list[list[Frame]] = field(default_factory=list)
    read_error: str = ""

    def take_snapshot(self) -> None:
        try:
            self.stacks.append(py_spy.main_thread_stack(self.process.pid, self.base))
        except py_spy.StackUnavailable as error:
            self.read_error = str(error).rstrip(".")

    def counters_if_alive(self) -> KernelCounters | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.status() != psutil.STATUS_ZOMBIE:
                return read_counters(self.process)
        return None

    def usual_state(self, world_size: int, seconds: float) -> RankState:
        """Return the state that the rank's most common stack shows."""
        stack = attach_progress.most_common_stack(self.stacks)
        state = rank_state_from_stack(stack, self.rank, world_size, self.process.pid)
        progress = Progress(accelerated=attach_progress.uses_gpu(self.process.pid))
        control_flow = read_control_flow(state.stack, self.base)
        return replace(state, still_for=seconds, progress=progress, surroundings=control_flow)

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


def _open_process(pid: int) -> psutil.Process:
    if pid <= 0 or pid >= 2**31:
        raise UsageError(f"{pid} is not a process id")
    process = psutil.Process(pid)
    if process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.NoSuchProcess(pid)
    return process


def _connections(ranks: LocalRanks) -> frozenset[TcpConnection]:
    with contextlib.suppress(OSError, psutil.Error):
        return frozenset(read_connections({rank: process.pid for rank, process in ranks.processes.items()}))
    return frozenset()


def _watch_ranks(ranks: LocalRanks) -> tuple[list[_WatchedRank], float, bool]:
    """Take stack snapshots. Return the ranks, the seconds taken, and whether data kept moving between the ranks."""
    watched_ranks = []
    for rank, process in sorted(ranks.processes.items()):
        with contextlib.suppress(psutil.NoSuchProcess):
            watched_ranks.append(_WatchedRank(rank, process, Path(process.cwd()), read_counters(process)))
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
    return watched_ranks, time.monotonic() - started_at, len(set(tcp_snapshots)) > _MIN_ROUNDS


def _with_worker_stacks(states: list[RankState], watched_ranks: list[_WatchedRank]) -> list[RankState]:
    """Add the stacks of the DataLoader workers to the first two ranks that are waiting for a batch."""
    bases = {watched.rank: watched.base for watched in watched_ranks}
    loading = [state for state in states if state.inside == IN_DATALOADER][:2]
    stacks = {}
    for state in loading:
        stacks[state.rank] = py_spy.worker_stacks(state.pid, bases[state.rank], _MAX_WORKER_STACKS // len(loading))
    return [replace(state, workers=stacks.get(state.rank, [])) for state in states]


def _observe_job(process: psutil.Process, masker: Masker) -> Node:
    """Watch the ranks of the job that a process belongs to. The result has a stall if no rank made progress."""
    ranks = find_ranks(process)
    command = [one_line(word) for word in masker.command(process.cmdline())]
    node = Node("attached", socket.gethostname(), command)
    watched_ranks, seconds, is_transferring = _watch_ranks(ranks)
    activities = {}
    for watched in watched_ranks:
        if not (counters := watched.counters_if_alive()):
            node.remarks.append(f"Rank {watched.rank} exited while ddprepro was watching it.")
        elif not watched.stacks:
            node.remarks.append(f"The stack of rank {watched.rank} could not be read: {watched.read_error}.")
        else:
            state = watched.usual_state(ranks.world_size, seconds)
            node.waits.append(state)
            increase = counters.since(watched.counters_at_start)
            activities[watched.rank] = classify_activity(state, watched.stacks, increase, watched.base)
            node.remarks.extend(watched.remarks(state.frame.file))
    if not node.waits:
        reason = node.remarks[0] if node.remarks else "The job has exited."
        raise UsageError(f"no rank of process {process.pid} could be read. {reason}")
    if not ranks.are_numbered:
        pids = ", ".join(str(state.pid) for state in node.waits)
        node.remarks.append(
            "The real rank numbers are unknown, and ranks on other nodes were not checked. "
            f"The ranks shown are numbered in the order in which they started (processes {pids})."
        )
    blocked = [state.rank for state in node.waits if is_waiting(state) and activities[state.rank] is Activity.IDLE]
    counts_as_progress = {Activity.WORKING} if blocked else {Activity.WORKING, Activity.WAKING}
    active = [rank for rank, activity in activities.items() if activity in counts_as_progress]
    if active and blocked and not is_transferring:
        node.remarks.append(
            f"While {format_ranks(active)} kept working, {format_ranks(blocked)} waited the whole time. "
            "ddprepro cannot tell whether that work will finish."
        )
    elif not active and not is_transferring:
        node.stalls.append(Stall(_with_worker_stacks(node.waits, watched_ranks), seconds, is_long=True))
        node.remarks.append(
            f"The job was watched for only {seconds:.0f} s, so a slow operation, such as saving a checkpoint, "
            "also looks like a hang. Run attach again to see whether the job has continued."
        )
    return node


def attach(pid: int) -> Recording:
    """Record a running job, given the process id of its launcher or of any rank."""
    try:
        process = _open_process(pid)
        masker = Masker(process.cmdline(), process.environ())  # environ() fails early if the process may not be read.
        return Recording([masker.fields(_observe_job(process, masker))])
    except psutil.NoSuchProcess:
        raise UsageError(f"there is no process {pid}; it has exited, or is on another node or in a container") from None
    except (psutil.AccessDenied, PermissionError):
        raise _permission_error(pid) from None
