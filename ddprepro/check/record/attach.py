"""Making a Recording of a job that is already running, from outside it. Nothing is stopped, signalled or written."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ddprepro.check.record import py_spy
from ddprepro.check.record.control_flow import surroundings
from ddprepro.check.record.progress_detector import Counts, Motion, motion, read_counts, uses_a_gpu, usual_stack
from ddprepro.check.record.rank_discovery import Ranks, find_ranks
from ddprepro.check.record.tcp_connections import Connection, read_connections
from ddprepro.errors import UsageError
from ddprepro.evidence.model import RankState, Stall
from ddprepro.evidence.rank_states import LOADER, is_waiting, rank_state_from_stack
from ddprepro.evidence.recording import Node, Recording
from ddprepro.masking import Masker
from ddprepro.probe.protocol import Frame, Progress
from ddprepro.text import name_ranks, one_line

_SECONDS = 5.0
_SECONDS_BETWEEN_ROUNDS = 0.1
_SECONDS_OF_ROUNDING = 2.0  # in the time at which a process started
_MIN_ROUNDS = 2
_MAX_WORKERS = 16  # that are read, of all the ranks together


@dataclass
class _Watched:
    rank: int
    process: psutil.Process
    base: Path
    before: Counts
    stacks: list[list[Frame]] = field(default_factory=list)
    problem: str = ""

    def look(self) -> None:
        try:
            self.stacks.append(py_spy.main_stack(self.process.pid, self.base))
        except py_spy.NotPermitted:
            raise
        except py_spy.NoStack as error:
            self.problem = str(error)

    def counts_if_alive(self) -> Counts | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.status() != psutil.STATUS_ZOMBIE:
                return read_counts(self.process)
        return None

    def wait(self, world_size: int, seconds: float) -> RankState:
        wait = rank_state_from_stack(usual_stack(self.stacks), self.rank, world_size, self.process.pid)
        progress = Progress(accelerated=uses_a_gpu(self.process.pid))
        return replace(wait, still_for=seconds, progress=progress, surroundings=surroundings(wait.stack, self.base))


def _no_rights(pid: int) -> UsageError:
    as_root = "" if os.geteuid() == 0 else f'run: sudo env "PATH=$PATH" ddprepro attach {pid}; '
    return UsageError(
        f"reading process {pid} needs the right to ptrace it: {as_root}in a container, add the SYS_PTRACE capability "
        "(docker run --cap-add SYS_PTRACE). Or start the job under ddprepro check, which needs no rights"
    )


def _process(pid: int) -> psutil.Process:
    if pid <= 0 or pid >= 2**31:
        raise UsageError(f"{pid} is not a process id")
    process = psutil.Process(pid)
    if process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.NoSuchProcess(pid)
    process.environ()  # the kernel allows this only to one who may read the process
    return process


def _connections(ranks: Ranks) -> frozenset[Connection]:
    with contextlib.suppress(OSError, psutil.Error):
        return frozenset(read_connections({rank: process.pid for rank, process in ranks.processes.items()}))
    return frozenset()


def _sample(ranks: Ranks) -> tuple[list[_Watched], float, bool]:
    """With how long it took, and whether bytes kept moving between the ranks."""
    watched, queues = [], list[frozenset[Connection]]()
    for rank, process in sorted(ranks.processes.items()):
        with contextlib.suppress(psutil.NoSuchProcess):
            watched.append(_Watched(rank, process, Path(process.cwd()), read_counts(process)))
    started = time.monotonic()

    def has_time() -> bool:
        return len(queues) < _MIN_ROUNDS or time.monotonic() - started < _SECONDS

    while has_time():
        for one in watched:
            if has_time():
                one.look()
        queues.append(_connections(ranks))
        time.sleep(_SECONDS_BETWEEN_ROUNDS)
    return watched, time.monotonic() - started, len(set(queues)) > _MIN_ROUNDS


def _with_workers(waits: list[RankState], watched: list[_Watched]) -> list[RankState]:
    bases = {one.rank: one.base for one in watched}
    loading = [wait.rank for wait in waits if wait.inside == LOADER][:2]
    return [
        replace(wait, workers=py_spy.worker_stacks(wait.pid, bases[wait.rank], _MAX_WORKERS // len(loading)))
        if wait.rank in loading
        else wait
        for wait in waits
    ]


def _remarks_on(one: _Watched, wait: RankState) -> Iterator[str]:
    with contextlib.suppress(OSError, psutil.Error):
        if one.process.status() == psutil.STATUS_STOPPED:
            yield f"why rank {one.rank} is suspended; to resume it: kill -CONT {one.process.pid}"
        if (one.base / wait.frame.file).stat().st_mtime > one.process.create_time() + _SECONDS_OF_ROUNDING:
            yield f"the source that is shown: {wait.frame.file} has changed since the job started"


def _look(given: psutil.Process, masker: Masker) -> Node:
    ranks, command = find_ranks(given), [one_line(word) for word in masker.command(given.cmdline())]
    watched, seconds, bytes_move = _sample(ranks)
    waits, motions, remarks = [], {}, []
    for one in watched:
        if not (after := one.counts_if_alive()):
            remarks.append(f"rank {one.rank}, which ended while it was watched")
        elif not one.stacks:
            remarks.append(f"rank {one.rank}, whose stack cannot be read: {one.problem}")
        else:
            waits.append(one.wait(ranks.world_size, seconds))
            motions[one.rank] = motion(waits[-1], one.stacks, one.before, after, one.base)
            remarks += _remarks_on(one, waits[-1])
    if not waits:
        raise UsageError(f"no rank of process {given.pid} could be read: {'; '.join(remarks[:1]) or 'it has ended'}")
    if not ranks.are_numbered:
        pids = ", ".join(str(wait.pid) for wait in waits)
        remarks.append(f"the ranks' own numbers, and any on other hosts: these are in the order of starting ({pids})")
    node = Node("attached", socket.gethostname(), command, waits=waits, remarks=remarks)
    held = [wait.rank for wait in waits if is_waiting(wait) and motions[wait.rank] is Motion.NONE]
    moving = [rank for rank, how in motions.items() if how is Motion.WORKS or (how is Motion.STIRS and not held)]
    if bytes_move or (moving and not held):
        return node
    if moving:
        remark = f"whether the work of {name_ranks(moving)} ends: {name_ranks(held)} waited all the time"
        return replace(node, remarks=[*remarks, remark])
    remark = f"what takes longer than {seconds:.0f} s, such as a slow save, looks the same: attach again to tell"
    return replace(
        node, stalls=[Stall(_with_workers(waits, watched), seconds, is_long=True)], remarks=[*remarks, remark]
    )


def attach(pid: int) -> Recording:
    try:
        process = _process(pid)
        masker = Masker(process.cmdline(), process.environ())
        return Recording([masker.fields(_look(process, masker))])
    except psutil.NoSuchProcess:
        raise UsageError(f"there is no process {pid}: it has ended, or is on another host or in a container") from None
    except (psutil.AccessDenied, PermissionError, py_spy.NotPermitted):
        raise _no_rights(pid) from None
