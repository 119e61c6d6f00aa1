"""The collectives that each rank has called.

A recording stores CollectiveTable and the classes in it. So a field may be added, with a default, but no field may be
renamed, removed or given another meaning.
"""

import base64
import math
import re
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

_MAX_ROWS_PER_LOG = 4096
_INTEGERS_PER_ROW = 4 + len(StepCounters._fields)
UNKNOWN_FRAME = Frame("?", 0, "", "")


@dataclass(frozen=True)
class CollectiveSite:
    """A place in the user's code from which collectives are called."""

    stack: list[Frame] = field(default_factory=list)  # only the frames in the user's code
    via: str = ""  # the torch function that the user called, if known: backward, DDP.forward, all_gather_object
    evaluating: bool = False  # a DDP model was in eval mode
    surroundings: ControlFlow = field(default_factory=ControlFlow)  # the loops and conditions around the call
    library_calls: list[str] = field(default_factory=list)  # the functions between the user's code and torch

    @property
    def frame(self) -> Frame:
        return self.stack[-1] if self.stack else UNKNOWN_FRAME

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Return a value that is equal for the same code on two nodes, even if it is in different folders."""
        return self.via, *((file_name(frame), frame.line) for frame in self.stack)


def file_name(frame: Frame) -> str:
    return frame.file.rpartition("/")[2]


@dataclass(frozen=True)
class DictKeys:
    """The keys of a dict that a collective may carry the values of. KeySet in protocol.py explains the fields."""

    variable: str
    is_looped: bool
    keys: tuple[str, ...]


@dataclass(frozen=True)
class CollectiveArguments:
    """The operation and the arguments of a collective. An empty string means that the value is not known.

    Attributes:
        shape: The shape of the tensor. For `new_group`, it is the list of members.
        size: The size in bytes that must be equal on every rank. For `new_group`, it is a checksum of the members.
        reduce: The reduce operation, such as SUM.
        root: The source or destination, as a rank within the process group, or -1 if there is none.
        selects: True if the loop around the call uses `key` to look up a value.
        handling: The type of the exception that was being handled during the call.
        key: The value of the variable of a loop around the call, if it is a string.
        dict_index: An index into CollectiveTable.dicts, or -1. The dict may be unrelated, so it is not compared.
    """

    operation: str
    dtype: str = ""
    shape: str = ""
    size: int = 0
    reduce: str = ""
    root: int = -1
    selects: bool = False
    handling: str = ""
    key: str = ""
    dict_index: int = field(default=-1, compare=False)

    @property
    def signature(self) -> tuple[str, int, int]:
        """Return the values that must be equal on every rank. Collectives that differ in them are incompatible."""
        return self.operation, self.size, self.root

    @property
    def numel(self) -> int | None:
        """Return the number of values in the tensor, or None if its shape is not known."""
        is_complete = re.fullmatch(r"\[[\d, ]{0,40}\]", self.shape)
        return math.prod(map(int, re.findall(r"\d+", self.shape))) if is_complete else None


class CollectiveRow(NamedTuple):
    """One collective of one rank, as the integers that a CollectiveLog stores."""

    number: int  # counted from 1 in each process group
    digest: int  # a running checksum of the collectives up to this one, or 0 if it is not known
    site: int  # an index into CollectiveTable.sites
    arguments: int  # an index into CollectiveTable.arguments
    counters: StepCounters = StepCounters()


@dataclass(frozen=True)
class CollectiveLog:
    """The recorded collectives of one rank in one process group. ProcessGroupInfo explains `job` to `members`."""

    pid: int
    job: str
    rank: int
    world_size: int
    name: str
    members: list[int]
    rows: str  # CollectiveRows, earliest first, as little-endian 32-bit integers, compressed with zlib, in base64
    unfinished: int = 0  # the number of the first collective that is known not to have completed, or 0
    tally: list[int] = field(default_factory=list)  # the StepCounters at their last change with no collective after it


def pack_rows(rows: Iterable[CollectiveRow]) -> str:
    """Encode the latest rows for `CollectiveLog.rows`."""
    integers = [value for row in sorted(rows)[-_MAX_ROWS_PER_LOG:] for value in (*row[:4], *row.counters)]
    return base64.b64encode(zlib.compress(struct.pack(f"<{len(integers)}I", *integers), 1)).decode()


def _unpack_rows(rows: str) -> "array[int]":
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(rows), 4 * _INTEGERS_PER_ROW * _MAX_ROWS_PER_LOG + 1)
    except zlib.error:
        data = b"?"
    if len(data) % (4 * _INTEGERS_PER_ROW) or not stream.eof:
        raise ValueError("a rank's log of collectives cannot be decoded")
    return array("I", struct.unpack(f"<{len(data) // 4}I", data))


@dataclass(frozen=True)
class CollectiveTable:
    """The recorded collectives of all ranks on one node. The logs refer to the sites and arguments by index."""

    sites: list[CollectiveSite] = field(default_factory=list)
    arguments: list[CollectiveArguments] = field(default_factory=list)
    logs: list[CollectiveLog] = field(default_factory=list)
    dicts: list[DictKeys] = field(default_factory=list)

    def dict_of(self, arguments: CollectiveArguments) -> DictKeys | None:
        return self.dicts[arguments.dict_index] if 0 <= arguments.dict_index < len(self.dicts) else None

    def validate(self) -> None:
        """Raise ValueError if a log cannot be decoded, or refers to a site or arguments that are not in the table."""
        for log in self.logs:
            rows = CollectiveHistory(log, self)
            if rows.count and (max(rows.sites) >= len(self.sites) or max(rows.arguments) >= len(self.arguments)):
                raise ValueError("the call site or the arguments of a collective are missing")


@dataclass(frozen=True)
class Collective:
    """One collective that one rank called, with the rank's step counters at that time."""

    number: int
    site: CollectiveSite
    arguments: CollectiveArguments
    counters: StepCounters
    is_unfinished: bool
    dict_keys: DictKeys | None = None
    root: int = -1  # the source or destination as a global rank, which is what the user passes as `src` or `dst`

    @property
    def name(self) -> str:
        """Return the name of the function that the user called, or of the operation if that is not known."""
        return self.site.via or self.arguments.operation

    @property
    def identity(self) -> tuple[object, ...]:
        """Return a value that is equal for two ranks' collectives if they come from the same point in the program."""
        return self.site.key, self.arguments.operation, self.arguments.key


class CollectiveHistory:
    """A decoded CollectiveLog, with one array for each column. `count` is how many collectives the rank has called."""

    def __init__(self, log: CollectiveLog, table: CollectiveTable) -> None:
        self.log, self.table, self.rank = log, table, log.rank
        self._cells = _unpack_rows(log.rows)
        self.numbers, self.digests, self.sites, self.arguments = (self._cells[i::_INTEGERS_PER_ROW] for i in range(4))
        self.count = self.numbers[-1] if self.numbers else 0

    def get(self, number: int) -> Collective | None:
        """Return the collective with this number, or None if it was never called or the log no longer holds it."""
        index = bisect_left(self.numbers, number)
        if index == len(self.numbers) or self.numbers[index] != number:
            return None
        site, arguments = self.table.sites[self.sites[index]], self.table.arguments[self.arguments[index]]
        counters = StepCounters(*self._cells[index * _INTEGERS_PER_ROW + 4 : (index + 1) * _INTEGERS_PER_ROW])
        is_unfinished = 0 < self.log.unfinished <= number
        root = self.log.members[arguments.root] if 0 <= arguments.root < len(self.log.members) else arguments.root
        return Collective(number, site, arguments, counters, is_unfinished, self.table.dict_of(arguments), root)

    def between(self, first: int, last: int) -> list[Collective]:
        """Return the collectives that the log holds with numbers from `first` to `last`, inclusive."""
        numbers = self.numbers[bisect_left(self.numbers, first) : bisect_left(self.numbers, last + 1)]
        return list(filter(None, map(self.get, numbers)))

    def has_called_from(self, site: CollectiveSite) -> bool:
        """Return True if the log holds a collective from this place in the code."""
        return any(self.table.sites[index].key == site.key for index in set(self.sites))

    @property
    def last_counters(self) -> StepCounters:
        """Return the rank's latest step counters, which may have changed after its last collective."""
        stored = StepCounters(*self.log.tally[: len(StepCounters._fields)])
        return max(stored, last.counters) if (last := self.get(self.count)) else stored
