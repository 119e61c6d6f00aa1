"""Reading the ring buffers in which the ranks log their collectives, from the scratch folder into a table."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ddprepro.evidence.collectives import (
    CollectiveArguments,
    CollectiveHistory,
    CollectiveLog,
    CollectiveRow,
    CollectiveSite,
    CollectiveTable,
    pack_rows,
)
from ddprepro.evidence.events import parse_json, validate_as
from ddprepro.evidence.model import ControlFlow
from ddprepro.probe.collective_ring_buffer import StepCounters, read_entries, read_header
from ddprepro.probe.protocol import NEW_GROUP, CallSite, Frame, ProcessGroupInfo
from ddprepro.text import printable


def _read_names_file(path: Path, base: Path) -> Iterator[ProcessGroupInfo | CallSite]:
    """Yield the process groups and the call sites that a rank's ring buffers refer to by number."""
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # The probe is still writing this line.
            data = parse_json(line, base)
            yield validate_as(ProcessGroupInfo, data) if "ring" in data else validate_as(CallSite, data)


def _parse_arguments(text: bytes) -> CollectiveArguments:
    fields = printable(text.decode(errors="replace")).split("\t", 8)
    operation, dtype, shape, size, reduce, root, selects, handling, key = fields
    return CollectiveArguments(operation, dtype, shape, int(size), reduce, int(root), selects == "1", handling, key)


def _last_digest(history: CollectiveHistory) -> bytes:
    """Return the checksum of all the collectives that a rank has made in one process group."""
    return history.digests[-1:].tobytes()


@dataclass
class RingBufferReader:
    """A reader of the collectives that the ranks on this node have logged so far."""

    scratch: Path
    base: Path
    read_control_flow: Callable[[tuple[Frame, ...]], ControlFlow]

    def read(self) -> CollectiveTable:
        table = CollectiveTable([CollectiveSite()])
        site_indices: dict[str, int] = {}
        argument_indices: dict[bytes, int] = {}
        for path in sorted(self.scratch.glob("*.names")):
            with contextlib.suppress(FileNotFoundError):  # A rank of a later job has removed the file.
                self._add_rank(path, table, site_indices, argument_indices)
        table.arguments.extend(map(_parse_arguments, argument_indices))
        return table

    def _add_rank(
        self, path: Path, table: CollectiveTable, site_indices: dict[str, int], argument_indices: dict[bytes, int]
    ) -> None:
        """Add one rank's collectives to the table. `path` is the rank's names file, RANK.PID.names.

        The probe describes a call site before it logs a collective from there. So the ring buffers are read first, and
        then every site that they refer to is in the names file.
        """
        rings = {int(ring.suffixes[-2][1:]): ring.read_bytes() for ring in path.parent.glob(f"{path.stem}.*.calls")}
        records = list(_read_names_file(path, self.base))
        index_by_site_number = {}
        for site in (record for record in records if isinstance(record, CallSite)):
            key = json.dumps([site.stack, site.via, site.evaluating], default=vars)
            if key not in site_indices:
                site_indices[key] = len(table.sites)
                control_flow = self.read_control_flow(tuple(site.stack))
                table.sites.append(CollectiveSite(site.stack, site.via, site.evaluating, control_flow))
            index_by_site_number[site.number] = site_indices[key]
        for group in (record for record in records if isinstance(record, ProcessGroupInfo) and rings.get(record.ring)):
            rows = set()
            for number, digest, site_number, counters, arguments in read_entries(rings[group.ring]):
                site_index = index_by_site_number.get(site_number, 0)
                argument_index = argument_indices.setdefault(arguments, len(argument_indices))
                rows.add(CollectiveRow(number, digest, site_index, argument_index, StepCounters(*counters)))
            identity = int(path.suffixes[0][1:]), group.job, group.rank, group.world_size, group.name, group.members
            table.logs.append(CollectiveLog(*identity, pack_rows(rows), *read_header(rings[group.ring])))

    def new_groups_differ(self) -> bool:
        """Return True if the ranks have not all made the same calls of `new_group`."""
        table = self.read()
        digests = {log.rank: _last_digest(CollectiveHistory(log, table)) for log in table.logs if log.name == NEW_GROUP}
        return len({digests.get(log.rank) for log in table.logs}) > 1

    def ranks_with_unmatched_collectives(self) -> set[int]:
        """Return the ranks that have made a collective which another rank of the same process group has not made."""
        table = self.read()
        histories_by_group = defaultdict(list)
        for log in table.logs:
            histories_by_group[log.job, log.name, tuple(log.members)].append(CollectiveHistory(log, table))
        ranks = set()
        for histories in histories_by_group.values():
            positions = {(history.count, _last_digest(history)) for history in histories}
            for history in histories:
                is_peer_missing = len(histories) < (len(history.log.members) or history.log.world_size)
                other_positions = positions - {(history.count, _last_digest(history))}
                if history.count and (is_peer_missing or any(count <= history.count for count, _ in other_positions)):
                    ranks.add(history.rank)
        return ranks
