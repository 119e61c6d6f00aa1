"""The file RANK.PID.N.calls, in which a rank logs its collectives in one process group, for the harness to read.

The file is mapped into memory. So an entry costs no system call, and it is kept even if the rank aborts at once.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from typing import Iterator, NamedTuple

MAX_LATEST = 1024  # the number of latest collectives that are kept
MAX_FIRSTS = 256  # the number of distinct collectives whose first occurrence is kept as well


class StepCounters(NamedTuple):
    """What a rank had done when it issued a collective. A recording stores the fields in this order."""

    steps: int = 0
    batches: int = 0  # from DataLoaders whose batches reach a backward pass
    forwards: int = 0  # forward passes through a DDP, with gradients enabled
    backwards: int = 0
    dropped_batches: int = 0  # batches that no backward pass followed
    dropped_forwards: int = 0
    without_allreduce: int = 0  # backward passes that issued no collective
    under_no_sync: int = 0  # the same, but after a forward pass under no_sync()
    raised: int = 0  # forward and backward passes that ended in an exception
    epoch_batches: int = 0  # This and the next two are copied to Progress. 0 stands for None.
    full_epoch_batches: int = 0
    exhausted: int = 0


_COUNTERS = struct.Struct(f"<{len(StepCounters._fields)}I")
_FIRST_UNFINISHED = struct.Struct("<I")
# An entry has the collective's number (from 1), a digest of all up to it, its call site, the counters and its text.
_ENTRY = struct.Struct(f"<3I{len(StepCounters._fields)}I160s")
_HEADER = _FIRST_UNFINISHED.size + _COUNTERS.size
_SLOT = _ENTRY.size + 4  # A checksum follows each entry, because it may be read while it is being written.
_SIZE = _HEADER + (MAX_LATEST + MAX_FIRSTS) * _SLOT


class RingBuffer:
    """The writer of one such file."""

    def __init__(self, path: str) -> None:
        self.count = self._digest = 0
        self._distinct: set[tuple[int, bytes]] = set()
        with open(path, "w+b") as file:
            os.posix_fallocate(file.fileno(), 0, _SIZE)  # Otherwise a full disk would cause SIGBUS.
            self._memory = mmap.mmap(file.fileno(), _SIZE)

    def add(self, site: int, description: bytes, signature: bytes, counters: list[int]) -> None:
        """Log a collective. `signature` is the part of its description that must be equal on every rank."""
        self.count += 1
        self._digest = zlib.crc32(signature, self._digest)
        slot = _ENTRY.pack(self.count, self._digest, site, *counters, description)
        slot += zlib.crc32(slot).to_bytes(4, "little")
        self._write(self.count % MAX_LATEST, slot)
        if len(self._distinct) < MAX_FIRSTS and (site, description) not in self._distinct:
            self._write(MAX_LATEST + len(self._distinct), slot)
            self._distinct.add((site, description))

    def _write(self, index: int, slot: bytes) -> None:
        start = _HEADER + index * _SLOT
        self._memory[start : start + _SLOT] = slot

    def remove_latest(self) -> None:
        """Remove the latest entry, which was logged in advance for a collective that was then not issued."""
        for start in range(_HEADER + MAX_LATEST * _SLOT, _SIZE, _SLOT):
            if _ENTRY.unpack_from(self._memory, start)[0] == self.count:
                self._write((start - _HEADER) // _SLOT, bytes(_SLOT))
        self._write(self.count % MAX_LATEST, bytes(_SLOT))
        self.count -= 1
        self._digest = _ENTRY.unpack_from(self._memory, _HEADER + self.count % MAX_LATEST * _SLOT)[1]

    def write_counters(self, counters: list[int]) -> None:
        _COUNTERS.pack_into(self._memory, _FIRST_UNFINISHED.size, *counters)

    def write_first_unfinished(self, first: int) -> None:
        """Store the number of the first collective that is known not to have completed, or 0."""
        _FIRST_UNFINISHED.pack_into(self._memory, 0, first)


def read_header(data: bytes) -> tuple[int, list[int]]:
    """Return the number of the first unfinished collective, and the rank's latest counters."""
    return _FIRST_UNFINISHED.unpack_from(data)[0], list(_COUNTERS.unpack_from(data, _FIRST_UNFINISHED.size))


def read_entries(data: bytes) -> Iterator[tuple[int, int, int, list[int], bytes]]:
    """Yield each entry's number, digest, call site, counters and text. They are unordered, and some come twice."""
    for start in range(_HEADER, len(data) - _SLOT + 1, _SLOT):
        slot, checksum = data[start : start + _ENTRY.size], data[start + _ENTRY.size : start + _SLOT]
        if zlib.crc32(slot).to_bytes(4, "little") == checksum:
            number, digest, site, *counters, description = _ENTRY.unpack(slot)
            yield number, digest, site, counters, description.rstrip(b"\0")
