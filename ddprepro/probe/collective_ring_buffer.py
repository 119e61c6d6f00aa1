"""The file in which a rank keeps its calls in one group: RANK.PID.N.calls. The probe writes it, and the harness reads.

It is mapped into memory, so a call costs no system call, and is there even if the rank aborts a moment later.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from typing import Iterator, NamedTuple

LATEST = 1024  # calls kept
FIRSTS = 256  # and besides, the first of each kind of call


class StepCounters(NamedTuple):
    """What a rank had done by the time of a call. A recording stores these in this order."""

    steps: int = 0
    batches: int = 0  # from loaders that feed a backward
    forwards: int = 0  # through a DDP, with gradients
    backwards: int = 0
    dropped_batches: int = 0  # that no backward followed
    dropped_forwards: int = 0
    cut_off: int = 0  # backward passes that made no collective
    unsynchronised: int = 0  # the same, but after a forward under no_sync()
    raised: int = 0  # forwards and backward passes that ended in an exception
    pass_batches: int = 0  # these three are Progress's, with 0 for None
    whole_pass: int = 0
    exhausted: int = 0


_TALLY = struct.Struct(f"<{len(StepCounters._fields)}I")
_COMPLETED = struct.Struct("<I")
# The call's number, from 1; a digest of the group's calls up to it; its site; the tally; its description.
_CALL = struct.Struct(f"<3I{len(StepCounters._fields)}I160s")
_HEADER = _COMPLETED.size + _TALLY.size
_SLOT = _CALL.size + 4  # a checksum follows, since a slot may be read while it is being written
_SIZE = _HEADER + (LATEST + FIRSTS) * _SLOT


class RingBuffer:
    def __init__(self, path: str) -> None:
        self.count = self._digest = 0
        self._kinds: set[tuple[int, bytes]] = set()
        with open(path, "w+b") as file:
            os.posix_fallocate(file.fileno(), 0, _SIZE)  # or a full disk would bring SIGBUS
            self._memory = mmap.mmap(file.fileno(), _SIZE)

    def add(self, site: int, description: bytes, signature: bytes, tally: list[int]) -> None:
        """The signature is the part of the description that sound ranks share."""
        self.count += 1
        self._digest = zlib.crc32(signature, self._digest)
        slot = _CALL.pack(self.count, self._digest, site, *tally, description)
        slot += zlib.crc32(slot).to_bytes(4, "little")
        self._write(self.count % LATEST, slot)
        if len(self._kinds) < FIRSTS and (site, description) not in self._kinds:
            self._write(LATEST + len(self._kinds), slot)
            self._kinds.add((site, description))

    def _write(self, index: int, slot: bytes) -> None:
        start = _HEADER + index * _SLOT
        self._memory[start : start + _SLOT] = slot

    def take_back(self) -> None:
        """The latest call was written down in advance, and then not made."""
        for start in range(_HEADER + LATEST * _SLOT, _SIZE, _SLOT):
            if _CALL.unpack_from(self._memory, start)[0] == self.count:
                self._write((start - _HEADER) // _SLOT, bytes(_SLOT))
        self._write(self.count % LATEST, bytes(_SLOT))
        self.count -= 1
        self._digest = _CALL.unpack_from(self._memory, _HEADER + self.count % LATEST * _SLOT)[1]

    def note_tally(self, tally: list[int]) -> None:
        _TALLY.pack_into(self._memory, _COMPLETED.size, *tally)

    def note_unfinished(self, first: int) -> None:
        """The number of the first call that is known not to have completed, or 0."""
        _COMPLETED.pack_into(self._memory, 0, first)


def read_header(data: bytes) -> tuple[int, list[int]]:
    """What `note_unfinished` and `note_tally` wrote."""
    return _COMPLETED.unpack_from(data)[0], list(_TALLY.unpack_from(data, _COMPLETED.size))


def read_calls(data: bytes) -> Iterator[tuple[int, int, int, list[int], bytes]]:
    """Each call's number, digest, site, tally and description, in no order, and some twice."""
    for start in range(_HEADER, len(data) - _SLOT + 1, _SLOT):
        slot, checksum = data[start : start + _CALL.size], data[start + _CALL.size : start + _SLOT]
        if zlib.crc32(slot).to_bytes(4, "little") == checksum:
            number, digest, site, *tally, description = _CALL.unpack(slot)
            yield number, digest, site, tally, description.rstrip(b"\0")
