"""Parsing the text that `py-spy dump` printed, for one process or for many, into the states of the ranks."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.check.record.flight_recorder import rank_in_file_name
from ddprepro.check.record.py_spy import PythonThread, fetching_frames, frame_with_source, is_in_device_wait, rank_stack
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import IN_DATALOADER, rank_state_from_stack, without_parent_frames
from ddprepro.probe.library_frames import is_unnamed_thread
from ddprepro.probe.protocol import Frame, Progress

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_PROCESS_LINE = re.compile(r"(Parent )?Process (\d{1,9}):")
_THREAD_LINE = re.compile(r"Thread \w+ \((idle|active)")
_FRAME_LINE = re.compile(r"(\S+) \((.{1,500}):(\d{1,7})\)")
_NON_RANK_FILE = re.compile(r"torch/distributed/(run|launch)\.py|resource_tracker\.py|compile_worker")
_SPAWNER_FILES = ("torch/multiprocessing/spawn.py", "multiprocessing/forkserver.py")


@dataclass
class _DumpedProcess:
    """One process in the output of py-spy."""

    source: str  # the name of the file that the output is in
    pid: int = 0
    parent_pid: int = 0
    threads: list[PythonThread] = field(default_factory=list)

    @property
    def stack(self) -> list[Frame]:
        return rank_stack(self.threads)

    @property
    def is_worker(self) -> bool:
        return any(frame.function == "_worker_loop" for frame in self.stack)

    @property
    def is_rank(self) -> bool:
        """Return True unless the process is a DataLoader worker, a launcher, or a helper such as a fork server."""
        stack = self.stack
        is_spawner = any(frame.file.endswith(_SPAWNER_FILES) for frame in stack[-3:]) and stack[-1].function == "select"
        if not stack or self.is_worker or is_spawner:
            return False
        return not any(_NON_RANK_FILE.search(frame.file) for frame in without_parent_frames(stack))


def _parse_frame(function: str, file: str, line: str, base: Path) -> Frame:
    """Make a Frame. py-spy shortens paths, so a standard-library file gets a prefix that marks it as library code."""
    is_stdlib = file.partition("/")[0].removesuffix(".py") in sys.stdlib_module_names
    return frame_with_source(f"/lib/python3/{file}" if is_stdlib else file, int(line), function, base)


def _parse_processes(source: str, text: str, base: Path) -> Iterator[_DumpedProcess]:
    process = _DumpedProcess(source)
    for line in map(str.strip, _COLOUR_CODE.sub("", text).splitlines()):
        if (match := _PROCESS_LINE.match(line)) and match[1]:
            process.parent_pid = int(match[2])
        elif match:
            yield process
            process = _DumpedProcess(source, int(match[2]))
        elif _THREAD_LINE.match(line):
            name = line.partition('"')[2].removesuffix('"')
            is_main = name == "MainThread"
            if is_main and any(thread.is_main for thread in process.threads):  # The text has no Process lines.
                yield process
                process = _DumpedProcess(source)
            process.threads.append(PythonThread([], is_main, is_unnamed_thread(name)))
        elif process.threads and (match := _FRAME_LINE.fullmatch(line)) and match[2].endswith((".py", ">")):
            process.threads[-1].frames.insert(0, _parse_frame(match[1], match[2], match[3], base))
    yield process


def _ranks_from_file_names(processes: list[_DumpedProcess]) -> list[int] | None:
    """Return the rank of each process, or None unless each is alone in a file whose name gives its rank."""
    numbers = [rank_in_file_name(process.source) for process in processes]
    names_say_rank = all("rank" in Path(process.source).name.lower() for process in processes)
    are_ranks = names_say_rank or set(numbers) == set(range(len(processes)))
    ranks = [number for number in numbers if number is not None]
    return ranks if are_ranks and len(set(ranks)) == len(processes) else None


def parse_py_spy_output(texts: dict[str, str], base: Path) -> tuple[list[RankState], bool]:
    """Parse py-spy's output, given by file name. Return the states of the ranks, and whether their numbers are known.

    If the numbers are not known, the ranks are numbered in the order of their files and process ids.
    """
    dumped = [process for source, text in texts.items() for process in _parse_processes(source, text, base)]
    latest = {(process.source, process.pid or -index): process for index, process in enumerate(dumped)}.values()
    rank_processes = [process for process in latest if process.is_rank]
    rank_processes.sort(key=lambda process: (process.source, process.pid))
    workers = [process for process in latest if process.is_worker]
    known_ranks = _ranks_from_file_names(rank_processes)
    ranks = known_ranks or range(len(rank_processes))
    states = []
    for rank, process in zip(ranks, rank_processes, strict=True):
        state = rank_state_from_stack(process.stack, rank, max(ranks) + 1, process.pid)
        if state.inside == IN_DATALOADER:
            stacks = [fetching_frames(worker.stack) for worker in workers if worker.parent_pid == process.pid]
            state.workers.extend(filter(None, stacks))
        waits_for_gpu = is_in_device_wait(process.stack)
        progress = Progress(accelerated=waits_for_gpu)
        states.append(
            replace(
                state,
                progress=progress,
                waits_for_device=waits_for_gpu,
                surroundings=read_control_flow(state.stack, base),
            )
        )
    return sorted(states, key=lambda state: state.rank), known_ranks is not None
