"""The ranks' Flight Recorder dumps, as a table of calls. They lack the reduce operation, the root and the tally."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddprepro.check.record.control_flow import surroundings
from ddprepro.check.record.flight_recorder_file import BadDump, Dump, DumpFrame, Entry, read_dump
from ddprepro.check.record.py_spy import frame_at
from ddprepro.evidence.collectives import (
    CollectiveArguments,
    CollectiveLog,
    CollectiveRow,
    CollectiveSite,
    CollectiveTable,
    packed,
)
from ddprepro.evidence.rank_states import user_frames
from ddprepro.probe.collective_names import SIZED_BY_OUTPUTS, operation_named
from ddprepro.probe.library_frames import enclosing_torch_call
from ddprepro.text import one_line

_MAX_FRAMES = 200
_EVERYONE = "1"
# c10's names, with Python's and their bytes.
_DTYPES = {
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Bool": ("bool", 1),
    "Short": ("int16", 2),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Int": ("int32", 4),
    "Float": ("float32", 4),
    "Long": ("int64", 8),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}


def rank_in_name(path: str) -> int | None:
    name = Path(path).name
    numbers = re.findall(r"(?i)rank\D?(\d{1,6})(?!\d)", name) or re.findall(r"(?<!\d)\d{1,6}(?!\d)", name)
    return int(numbers[-1]) if numbers else None


def _operation(entry: Entry) -> str | None:
    return None if entry.is_p2p else operation_named(entry.profiling_name.partition(":")[2])


def _arguments(entry: Entry) -> CollectiveArguments:
    operation = _operation(entry) or ""
    inputs, outputs = (entry.input_sizes, entry.input_dtypes), (entry.output_sizes, entry.output_dtypes)
    shapes, dtypes = outputs if operation == "scatter" or not entry.input_sizes else inputs
    if operation == "barrier" or not shapes:
        return CollectiveArguments(operation)
    dtype, width = _DTYPES.get(dtypes[0], (one_line(dtypes[0], 24), 1)) if dtypes else ("", 1)
    sized = [] if operation == "all_to_all" else (outputs if operation in SIZED_BY_OUTPUTS else inputs)[0]
    return CollectiveArguments(
        operation, dtype, str(shapes[0][:8]), width * sum(math.prod(shape[:64]) for shape in sized)
    )


def _members(dump: Dump, name: str) -> list[int]:
    ranks = dump.pg_config[name].ranks if name in dump.pg_config else ""
    return [int(rank) for rank in re.findall(r"\d+", str(ranks)) if len(rank) <= 6]


def _first_unfinished(entries: dict[int, Entry], says_completed: bool) -> int:
    """An older gloo calls no entry completed, and retires one that timed out too. So its last may be either."""
    for number, entry in entries.items():
        if entry.state != "completed" and (says_completed or not entry.retired or number == max(entries)):
            return number
    return 0


class DumpReader:
    def __init__(self, base: Path) -> None:
        self.remarks: list[str] = []
        self._base = base
        self._sites: dict[tuple[Any, ...], int] = {}
        self._table = CollectiveTable()
        self._arguments: dict[CollectiveArguments, int] = {}
        self._names: dict[int, str] = {}  # by rank
        self._world_size = 0

    def add(self, name: str) -> None:
        try:
            rank = rank_in_name(name)
            dump = read_dump(Path(name))
            if rank is None:
                raise BadDump("its name must end in its rank, as torch's do")
            if rank in self._names:
                raise BadDump(f"{self._names[rank]} is rank {rank}'s too; give one run's dumps")
            everyone = _members(dump, "0")
            if everyone and rank not in everyone:
                raise BadDump(f"its name says rank {rank}, in a job of {len(everyone)}")
            self._table.logs.extend(self._logs(rank, dump))
        except BadDump as error:
            self.remarks.append(f"the dump {one_line(name)}: {error}")
            return
        self._names[rank] = one_line(name)
        if not dump.entries:
            self.remarks.append("a dump lists no call: its rank made none, or TORCH_FR_BUFFER_SIZE was 0")
        highest = max([rank, *(member for group in dump.pg_config for member in _members(dump, group))])
        self._world_size = max(self._world_size, highest + 1)

    def table(self) -> CollectiveTable:
        logs = [
            replace(log, world_size=self._world_size, members=log.members * (len(log.members) < self._world_size))
            for log in self._table.logs
        ]
        return CollectiveTable(self._table.sites, list(self._arguments), logs)

    def _logs(self, rank: int, dump: Dump) -> list[CollectiveLog]:
        if not dump.entries and any(status.last_enqueued_collective > 0 for status in dump.pg_status.values()):
            raise BadDump("it lists none of the rank's calls; dump with includeCollectives, and without onlyActive")
        groups: dict[str, list[Entry]] = defaultdict(list, {"": []})
        for entry in dump.entries:
            name, description = entry.process_group
            if description == "default_pg" or name == "0" or (not name and not entry.pg_id):
                groups[""].append(entry)
            elif name:
                groups[name].append(entry)
            else:
                self.remarks.append("groups other than the default one, which this torch's dumps of gloo do not name")
        says_completed = any(entry.state == "completed" or "gloo" not in entry.profiling_name for entry in dump.entries)
        is_whole = bool(dump.entries) and dump.entries[0].record_id == 0
        logs = []
        for name, entries in groups.items():
            calls = self._numbered(entries, is_whole, says_completed)
            rows = [CollectiveRow(number, 0, self._site(entry), self._index(entry)) for number, entry in calls.items()]
            whose = (f"torch's {one_line(name, 64)}", _members(dump, name)) if name else (_EVERYONE, [])
            logs.append(CollectiveLog(0, "", rank, 0, *whose, packed(rows), _first_unfinished(calls, says_completed)))
        return logs

    def _numbered(self, entries: list[Entry], is_whole: bool, says_completed: bool) -> dict[int, Entry]:
        calls: dict[int, Entry] = {}
        for entry in filter(_operation, entries):
            calls.setdefault(entry.collective_seq_id, entry)
        if says_completed or not calls or (max(calls) - min(calls) < len(calls) and not is_whole):
            return dict(sorted(calls.items()))
        # An older gloo's numbers count sends and receives too, which differ between sound ranks.
        if not is_whole:
            raise BadDump("its calls are numbered together with its sends, and it no longer has the first of them")
        return dict(enumerate(calls.values(), 1))

    def _index(self, entry: Entry) -> int:
        return self._arguments.setdefault(_arguments(entry), len(self._arguments))

    def _site(self, entry: Entry) -> int:
        try:
            key = tuple((frame["filename"], frame["line"], frame["name"]) for frame in entry.frames[:_MAX_FRAMES])
            if key in self._sites:
                return self._sites[key]
            given = [DumpFrame(filename=file, line=line, name=name) for file, line, name in reversed(key)]
        except (TypeError, LookupError, ValueError):
            raise BadDump("an entry's frames are damaged") from None
        stack = [frame_at(frame.filename, frame.line, frame.name, self._base) for frame in given]
        own, via = user_frames(stack), enclosing_torch_call([(frame.file, frame.function) for frame in stack])
        self._sites[key] = len(self._table.sites)
        self._table.sites.append(CollectiveSite(own, via, surroundings=surroundings(own, self._base)))
        return self._sites[key]
