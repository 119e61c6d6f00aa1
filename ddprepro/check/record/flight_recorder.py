"""Converting the ranks' Flight Recorder dumps to a table of collectives.

Unlike the probe's data, dumps do not have the reduce operation, the root rank or the step counters.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddprepro.check.record.control_flow import read_control_flow
from ddprepro.check.record.flight_recorder_file import DEFAULT_GROUP, BadDump, Dump, DumpEntry, read_dump
from ddprepro.check.record.flight_recorder_progress import (
    collective_name,
    describe_groups,
    direction_and_peer,
    merge_coalesced,
    omits_unfinished_calls,
)
from ddprepro.check.record.py_spy import frame_with_source
from ddprepro.evidence import collectives
from ddprepro.evidence.collectives import CollectiveArguments, CollectiveLog, CollectiveRow, CollectiveTable
from ddprepro.evidence.events import validate_as
from ddprepro.evidence.rank_states import user_frames
from ddprepro.evidence.unfinished_calls import DumpedRank, UnfinishedCall
from ddprepro.probe.collective_names import SIZED_BY_OUTPUTS
from ddprepro.probe.library_frames import enclosing_torch_call
from ddprepro.text import one_line

_MAX_FRAMES = 200
_DEFAULT_GROUP_NAME = "1"  # as the probe names it
_UNNAMED_GROUPS = "Only the default process group was checked, because this torch's gloo dumps do not name the others."
_EMPTY_DUMP = "A dump lists no collective. Either its rank made none, or its Flight Recorder was turned off."
# For each of c10's dtypes, its name in Python and its size in bytes.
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


def rank_in_file_name(path: str) -> int | None:
    """Return the number after "rank" in a file's name, or else the last number in the name."""
    name = Path(path).name
    numbers = re.findall(r"(?i)rank\D?(\d{1,6})(?!\d)", name) or re.findall(r"(?<!\d)\d{1,6}(?!\d)", name)
    return int(numbers[-1]) if numbers else None


def _collective_arguments(entry: DumpEntry) -> CollectiveArguments:
    operation = collective_name(entry) or ""
    shapes, dtypes = entry.input_sizes, entry.input_dtypes
    if operation == "scatter" or not shapes:
        shapes, dtypes = entry.output_sizes, entry.output_dtypes
    if operation == "barrier" or not shapes:
        return CollectiveArguments(operation)
    dtype, item_bytes = _DTYPES.get(dtypes[0], (one_line(dtypes[0], 24), 1)) if dtypes else ("", 1)
    compared_shapes = entry.output_sizes if operation in SIZED_BY_OUTPUTS else entry.input_sizes
    numel = 0 if operation == "all_to_all" else sum(math.prod(shape[:64]) for shape in compared_shapes)
    return CollectiveArguments(operation, dtype, str(shapes[0][:8]), item_bytes * numel)


def _first_unfinished(entries: dict[int, DumpEntry], is_old_gloo: bool) -> int:
    """Return the number of the first collective that may not have completed, or 0 if all have.

    An older gloo never marks an entry as completed. It retires an entry that finished, but also one that timed out,
    so its last entry may be either.
    """
    for number, entry in entries.items():
        if entry.state != "completed" and (not is_old_gloo or not entry.retired or number == max(entries)):
            return number
    return 0


def _collectives_by_number(entries: list[DumpEntry], has_first_entry: bool, is_old_gloo: bool) -> dict[int, DumpEntry]:
    """Return the collectives of one process group, by numbers that can be compared between ranks.

    An older gloo counts sends and receives in its sequence numbers, and those differ between healthy ranks. Its
    collectives are counted again from the start, which is possible only if the dump still has its first entry.
    """
    by_number: dict[int, DumpEntry] = {}
    for entry in filter(collective_name, entries):
        by_number.setdefault(entry.collective_seq_id, entry)
    if is_old_gloo and has_first_entry:
        return dict(enumerate(by_number.values(), 1))
    if is_old_gloo and by_number and max(by_number) - min(by_number) >= len(by_number):
        raise BadDump("its sequence numbers also count sends and receives, and its first entries were overwritten")
    return dict(sorted(by_number.items()))


class DumpReader:
    """A builder of a CollectiveTable. Call `add` for each rank's dump, and then `table` and `dumped_ranks`."""

    def __init__(self, base: Path) -> None:
        self.remarks: list[str] = []  # sentences about what could not be checked
        self.has_calls = False  # True if any dump shows that its rank has made a call
        self._base = base
        self._table = CollectiveTable()
        self._site_indices: dict[tuple[Any, ...], int] = {}
        self._argument_indices: dict[CollectiveArguments, int] = {}
        self._paths_by_rank: dict[int, str] = {}
        self._dumped_ranks: list[DumpedRank] = []
        self._world_size = 0

    def add(self, path: str) -> None:
        """Read one rank's dump. If it cannot be used, add a remark that says why."""
        try:
            rank = rank_in_file_name(path)
            dump = read_dump(Path(path))
            if rank is None:
                raise BadDump("its file name must end in its rank, as in nccl_trace_rank_0")
            if rank in self._paths_by_rank:
                raise BadDump(f"{self._paths_by_rank[rank]} is also from rank {rank}; give the dumps of only one job")
            all_ranks = dump.members(DEFAULT_GROUP)
            if all_ranks and rank not in all_ranks:
                raise BadDump(f"its file name says rank {rank}, but its world size is {len(all_ranks)}")
            self._read_rank(rank, dump)
        except BadDump as error:
            self.remarks.append(f"ddprepro could not use the dump {one_line(path)}: {error}.")
            return
        self._paths_by_rank[rank] = one_line(path)
        if dump.entries or any(status.last_enqueued_collective > 0 for status in dump.pg_status.values()):
            self.has_calls = True
        else:
            self.remarks.append(_EMPTY_DUMP)
        highest_rank = max([rank, *(member for group in dump.pg_config for member in dump.members(group))])
        self._world_size = max(self._world_size, highest_rank + 1)

    def table(self) -> CollectiveTable:
        """Return the collectives of all dumps. As in the probe's data, a group of all ranks lists no members."""
        logs = []
        for log in self._table.logs:
            members = log.members if len(log.members) < self._world_size else []
            logs.append(replace(log, world_size=self._world_size, members=members))
        return CollectiveTable(self._table.sites, list(self._argument_indices), logs)

    def dumped_ranks(self) -> list[DumpedRank]:
        """Return the state of each rank.

        An older gloo does not list the members of a process group. They are then the ranks that have used it.
        """
        users = defaultdict(list)
        for dumped in sorted(self._dumped_ranks, key=lambda dumped: dumped.rank):
            for name in dumped.groups:
                users[name].append(dumped.rank)
        users[DEFAULT_GROUP] = list(range(self._world_size))
        for dumped in self._dumped_ranks:
            unlisted = [name for name, group in dumped.groups.items() if not group.members]
            dumped.groups.update({name: replace(dumped.groups[name], members=users[name]) for name in unlisted})
        return sorted(self._dumped_ranks, key=lambda dumped: dumped.rank)

    def _read_rank(self, rank: int, dump: Dump) -> None:
        """Add one log for each process group in a rank's dump, and the calls that had not completed."""
        if omits_unfinished_calls(dump):
            raise BadDump("it lists none of the rank's unfinished collectives; dump with includeCollectives")
        entries = merge_coalesced(dump)
        entries_by_group: dict[str, list[DumpEntry]] = defaultdict(list, {DEFAULT_GROUP: []})
        for entry in entries:
            entries_by_group[entry.group_name].append(entry)
        if entries_by_group.pop("", None):
            self.remarks.append(_UNNAMED_GROUPS)
        is_old_gloo = all("gloo" in entry.profiling_name and entry.state != "completed" for entry in entries)
        has_first_entry = bool(entries) and entries[0].record_id == 0
        numbered = {
            name: _collectives_by_number(in_group, has_first_entry, is_old_gloo)
            for name, in_group in entries_by_group.items()
        }
        logs = [self._log(rank, dump, name, by_number, is_old_gloo) for name, by_number in numbered.items()]
        numbers = {id(entry): number for by_number in numbered.values() for number, entry in by_number.items()}
        # An older gloo also retires a call that has timed out, but then the rank makes no later one.
        candidates = [entry for entry in entries if not (is_old_gloo and entry.retired and entry is not entries[-1])]
        calls = [self._unfinished_call(dump, entry, numbers.get(id(entry))) for entry in candidates]
        # Under NCCL, a send or a receive has the number of the collective before it.
        last_listed = {
            name: max(numbered[name], default=0) if is_old_gloo else in_group[-1].collective_seq_id
            for name, in_group in entries_by_group.items()
            if in_group
        }
        self._table.logs.extend(logs)
        self._dumped_ranks.append(
            DumpedRank(rank, list(filter(None, calls)), describe_groups(dump, entries, last_listed))
        )

    def _log(
        self, rank: int, dump: Dump, name: str, by_number: dict[int, DumpEntry], is_old_gloo: bool
    ) -> CollectiveLog:
        rows = collectives.pack_rows(self._row(number, entry) for number, entry in by_number.items())
        is_default = name == DEFAULT_GROUP
        group = (_DEFAULT_GROUP_NAME, []) if is_default else (f"torch's {one_line(name, 64)}", dump.members(name))
        return CollectiveLog(0, "", rank, 0, *group, rows, _first_unfinished(by_number, is_old_gloo))

    def _unfinished_call(self, dump: Dump, entry: DumpEntry, number: int | None) -> UnfinishedCall | None:
        """Describe an entry, or return None if it had completed. `number` is given if it is a collective."""
        if entry.state == "completed":
            return None
        transfer = direction_and_peer(entry, dump.members(entry.group_name)) if entry.is_p2p else None
        is_on_device = "gloo" not in entry.profiling_name
        if not (number or (transfer and (is_on_device or not entry.retired))):
            return None
        operation, peer = transfer or (collective_name(entry) or "", None)
        site = self._table.sites[self._site_index(entry)]
        frame = site.frame if site.stack else None
        is_started, in_backward = entry.state == "started", site.via == "backward"
        return UnfinishedCall(
            entry.group_name, operation, number or entry.p2p_seq_id, peer, is_on_device, is_started, in_backward, frame
        )

    def _row(self, number: int, entry: DumpEntry) -> CollectiveRow:
        site_index = self._site_index(entry)
        argument_index = self._argument_indices.setdefault(_collective_arguments(entry), len(self._argument_indices))
        return CollectiveRow(number, 0, site_index, argument_index)

    def _site_index(self, entry: DumpEntry) -> int:
        """Return the index of the entry's call site in the table, and add the site if it is new."""
        try:
            positions = tuple((frame["filename"], frame["line"], frame["name"]) for frame in entry.frames[:_MAX_FRAMES])
            key = positions, entry.is_in_backward
            if key in self._site_indices:
                return self._site_indices[key]
            frames = validate_as(list[tuple[str, int, str]], positions[::-1])
        except (TypeError, LookupError, ValueError):
            raise BadDump("an entry's stack frames are damaged") from None
        stack = [frame_with_source(file, line, function, self._base) for file, line, function in frames]
        user_stack = user_frames(stack)
        calls = [(frame.file, frame.function) for frame in stack]
        via = "backward" if entry.is_in_backward else enclosing_torch_call(calls)
        control_flow = read_control_flow(user_stack, self._base)
        self._table.sites.append(collectives.CollectiveSite(user_stack, via, surroundings=control_flow))
        return self._site_indices.setdefault(key, len(self._table.sites) - 1)
