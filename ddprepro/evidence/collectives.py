"""The collective calls that ranks have made. A recording stores these, so the protocol's rule holds here too."""

import base64
import struct
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ddprepro.evidence.model import ControlFlow
from ddprepro.probe.collective_ring_buffer import StepCounters
from ddprepro.probe.protocol import Frame

MAX_CALLS = 4096  # in one log
_WIDTH = 4 + len(StepCounters._fields)
NOWHERE = Frame("?", 0, "", "")


@dataclass(frozen=True)
class CollectiveSite:
    """Where calls come from."""

    stack: list[Frame] = field(default_factory=list)  # the user's own frames
    via: str = ""  # what the user called, if it is known: backward, DDP.forward, all_gather_object
    evaluating: bool = False
    surroundings: ControlFlow = field(default_factory=ControlFlow)

    @property
    def frame(self) -> Frame:
        return self.stack[-1] if self.stack else NOWHERE

    @cached_property
    def place(self) -> tuple[object, ...]:
        """Equal for the same code on two nodes, which may keep it in different folders."""
        return self.via, *((frame.file.rpartition("/")[2], frame.line) for frame in self.stack)


@dataclass(frozen=True)
class CollectiveArguments:
    """What was asked for. An empty string is not known."""

    operation: str
    dtype: str = ""
    shape: str = ""  # of a new group, its members
    size: int = 0  # what must be equal on every rank: bytes, or a checksum of the members
    reduce: str = ""
    root: int = -1  # by its rank within the group
    selects: bool = False  # the loop looks a value up by the key
    handling: str = ""  # the type of the exception that was being handled
    key: str = ""  # the variable of a loop around the call, if it is a string

    @property
    def signature(self) -> tuple[str, int, int]:
        """Calls that differ in this cannot meet."""
        return self.operation, self.size, self.root


class CollectiveRow(NamedTuple):
    number: int  # from 1, within its group
    digest: int  # of the calls up to this one; 0 if it is not known
    site: int  # these two are indices into the table's lists
    arguments: int
    tally: StepCounters = StepCounters()


@dataclass(frozen=True)
class CollectiveLog:
    """The calls that are kept of one rank in one group. The first six fields are a CallGroup's."""

    pid: int
    job: str
    rank: int
    world_size: int
    name: str
    members: list[int]
    rows: str  # base64 of zlib of little-endian numbers of 32 bits, in the order of Row, the earliest call first
    unfinished: int = 0  # the first call that is known not to have completed
    tally: list[int] = field(default_factory=list)  # at its latest change that no call followed


def packed(rows: Iterable[CollectiveRow]) -> str:
    numbers = [number for row in sorted(rows)[-MAX_CALLS:] for number in (*row[:4], *row.tally)]
    return base64.b64encode(zlib.compress(struct.pack(f"<{len(numbers)}I", *numbers), 1)).decode()


def _unpacked(rows: str) -> "array[int]":
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(rows), 4 * _WIDTH * MAX_CALLS + 1)
    except zlib.error:
        data = b"?"
    if len(data) % (4 * _WIDTH) or not stream.eof:
        raise ValueError("a rank's calls cannot be unpacked")
    return array("I", struct.unpack(f"<{len(data) // 4}I", data))


@dataclass(frozen=True)
class CollectiveTable:
    """One node's."""

    sites: list[CollectiveSite] = field(default_factory=list)
    arguments: list[CollectiveArguments] = field(default_factory=list)
    logs: list[CollectiveLog] = field(default_factory=list)

    def require_whole(self) -> None:
        for log in self.logs:
            history = CollectiveHistory(log, self)
            if history.count and (
                max(history.sites) >= len(self.sites) or max(history.arguments) >= len(self.arguments)
            ):
                raise ValueError("a call's line or arguments are missing")


@dataclass(frozen=True)
class Collective:
    number: int
    site: CollectiveSite
    arguments: CollectiveArguments
    tally: StepCounters
    is_unfinished: bool

    @property
    def name(self) -> str:
        return self.site.via or self.arguments.operation

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two ranks' calls from the same point of a program."""
        return self.site.place, self.arguments.operation, self.arguments.key


class CollectiveHistory:
    """A log, unpacked into columns."""

    def __init__(self, log: CollectiveLog, table: CollectiveTable) -> None:
        self.log, self.table, self.rank = log, table, log.rank
        self._cells = _unpacked(log.rows)
        self.numbers, self.digests, self.sites, self.arguments = (self._cells[at::_WIDTH] for at in range(4))
        self.count = self.numbers[-1] if self.numbers else 0

    def call(self, number: int) -> Collective | None:
        """None if it was not made, or is no longer kept."""
        index = bisect_left(self.numbers, number)
        if index == len(self.numbers) or self.numbers[index] != number:
            return None
        site, arguments = self.table.sites[self.sites[index]], self.table.arguments[self.arguments[index]]
        tally = StepCounters(*self._cells[index * _WIDTH + 4 : (index + 1) * _WIDTH])
        return Collective(number, site, arguments, tally, is_unfinished=0 < self.log.unfinished <= number)

    def calls(self, first: int, last: int) -> list[Collective]:
        kept = self.numbers[bisect_left(self.numbers, first) : bisect_left(self.numbers, last + 1)]
        return list(filter(None, map(self.call, kept)))

    @property
    def last_tally(self) -> StepCounters:
        noted, last = StepCounters(*self.log.tally[: len(StepCounters._fields)]), self.call(self.count)
        return max(noted, last.tally) if last else noted
