"""Reading what `py-spy dump` printed, for one process or for many."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddprepro.check.record.control_flow import surroundings
from ddprepro.check.record.flight_recorder import rank_in_name
from ddprepro.check.record.py_spy import fetching_frames, frame_at
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import LOADER, rank_state_from_stack, without_parent_frames
from ddprepro.probe.protocol import Frame, Progress

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PROCESS = re.compile(r"(Parent )?Process (\d{1,9}):")
_THREAD = re.compile(r"Thread \w+ \((idle|active)")
_FRAME = re.compile(r"(\S+) \((.{1,500}):(\d{1,7})\)")
_WAITS_FOR_A_DEVICE = re.compile(r"\.(item|cpu|tolist|cuda|to|synchronize)\(")
_NO_RANK = re.compile(r"torch/distributed/(run|launch)\.py|resource_tracker\.py|compile_worker")


@dataclass
class _Dumped:
    source: str
    pid: int = 0
    parent: int = 0
    threads: list[tuple[bool, list[Frame]]] = field(default_factory=list)  # whether each is the main one

    @property
    def stack(self) -> list[Frame]:
        threads = [(not is_main, "threading.py" in stack[-1].file, stack) for is_main, stack in self.threads if stack]
        return min(threads, key=lambda thread: thread[:2])[2][::-1] if threads else []

    @property
    def is_worker(self) -> bool:
        return any(frame.function == "_worker_loop" for frame in self.stack)

    @property
    def is_rank(self) -> bool:
        stack = self.stack
        if not stack or self.is_worker or (stack[-1].function == "select" and self._only_waits_for_children):
            return False
        return not any(_NO_RANK.search(frame.file) for frame in without_parent_frames(stack))

    @property
    def _only_waits_for_children(self) -> bool:
        return any(
            frame.file.endswith(("torch/multiprocessing/spawn.py", "multiprocessing/forkserver.py"))
            for frame in self.stack[-3:]
        )


def _frame(function: str, file: str, line: str, base: Path) -> Frame:
    """py-spy cuts a library's path down to its package."""
    is_standard = file.partition("/")[0].removesuffix(".py") in sys.stdlib_module_names
    return frame_at(f"/lib/python3/{file}" if is_standard else file, int(line), function, base)


def _processes(source: str, text: str, base: Path) -> Iterator[_Dumped]:
    one = _Dumped(source)
    for line in map(str.strip, _COLOUR.sub("", text).splitlines()):
        if (found := _PROCESS.match(line)) and found[1]:
            one.parent = int(found[2])
        elif found:
            yield one
            one = _Dumped(source, int(found[2]))
        elif _THREAD.match(line):
            is_main = line.endswith('"MainThread"')
            if is_main and any(main for main, _ in one.threads):  # a paste without the processes' headings
                yield one
                one = _Dumped(source)
            one.threads.append((is_main, []))
        elif one.threads and (found := _FRAME.fullmatch(line)) and found[2].endswith((".py", ">")):
            one.threads[-1][1].append(_frame(found[1], found[2], found[3], base))
    yield one


def _numbers(ranks: list[_Dumped]) -> list[int] | None:
    """From the files' names, if each holds one rank."""
    numbers = [rank_in_name(one.source) for one in ranks]
    is_said = all("rank" in Path(one.source).name.lower() for one in ranks) or set(numbers) == set(range(len(ranks)))
    known = [number for number in numbers if number is not None]
    return known if is_said and len(set(known)) == len(ranks) else None


def read_stacks(texts: dict[str, str], base: Path) -> tuple[list[RankState], bool]:
    """With whether the ranks' numbers are their own, and not only the order of their process ids."""
    dumped = [one for source, text in texts.items() for one in _processes(source, text, base)]
    latest = {(one.source, one.pid or -index): one for index, one in enumerate(dumped)}.values()
    ranks = sorted((one for one in latest if one.is_rank), key=lambda one: (one.source, one.pid))
    workers = [one for one in latest if one.is_worker]
    numbers, waits = _numbers(ranks), []
    world_size = max([len(ranks), *(number + 1 for number in numbers or ())])
    for number, one in zip(numbers or range(len(ranks)), ranks, strict=True):
        wait = rank_state_from_stack(one.stack, number, world_size, one.pid)
        own = [fetching_frames(worker.stack) for worker in workers if worker.parent == one.pid]
        busy = list(filter(None, own)) if wait.inside == LOADER else []
        is_on_a_gpu = "torch/cuda/" in one.stack[-1].file or _WAITS_FOR_A_DEVICE.search(one.stack[-1].source)
        wait = replace(wait, progress=Progress(accelerated=bool(is_on_a_gpu)))
        waits.append(replace(wait, surroundings=surroundings(wait.stack, base), workers=busy))
    return sorted(waits, key=lambda wait: wait.rank), numbers is not None
