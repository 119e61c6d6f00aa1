"""Reading the ranks' rings of calls from scratch space, into a table."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ddprepro.evidence.collectives import (
    CollectiveArguments,
    CollectiveHistory,
    CollectiveLog,
    CollectiveRow,
    CollectiveSite,
    CollectiveTable,
    packed,
)
from ddprepro.evidence.events import parse_json, typed
from ddprepro.evidence.model import ControlFlow
from ddprepro.probe.collective_ring_buffer import StepCounters, read_calls, read_header
from ddprepro.probe.protocol import NEW_GROUP, CallSite, Frame, ProcessGroupInfo
from ddprepro.text import printable


def _described(path: Path, base: Path) -> Iterator[ProcessGroupInfo | CallSite]:
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # it is being written
            data = parse_json(line, base)
            yield typed(ProcessGroupInfo, data) if "ring" in data else typed(CallSite, data)


def _arguments(description: bytes) -> CollectiveArguments:
    words = printable(description.decode(errors="replace")).split("\t", 8)
    operation, dtype, shape, size, reduce, root, selects, handling, key = words
    return CollectiveArguments(operation, dtype, shape, int(size), reduce, int(root), selects == "1", handling, key)


class RingReader:
    def __init__(self, scratch: Path, base: Path, surroundings: Callable[[tuple[Frame, ...]], ControlFlow]) -> None:
        self._scratch, self._base, self._surroundings = scratch, base, surroundings

    def read(self) -> CollectiveTable:
        table = CollectiveTable([CollectiveSite()])
        sites: dict[str, int] = {}
        descriptions: dict[bytes, int] = {}
        for path in sorted(self._scratch.glob("*.names")):
            with contextlib.suppress(FileNotFoundError):  # a later job's rank has removed it
                self._add_rank(path, table, sites, descriptions)
        table.arguments.extend(map(_arguments, descriptions))
        return table

    def _add_rank(
        self, path: Path, table: CollectiveTable, sites: dict[str, int], descriptions: dict[bytes, int]
    ) -> None:
        # A site is described before its first call, so the rings are read first.
        rings = {int(ring.suffixes[-2][1:]): ring.read_bytes() for ring in path.parent.glob(f"{path.stem}.*.calls")}
        described, indices = list(_described(path, self._base)), {}
        for site in (one for one in described if isinstance(one, CallSite)):
            name = json.dumps([site.stack, site.via, site.evaluating], default=vars)
            if name not in sites:
                sites[name] = len(table.sites)
                table.sites.append(
                    CollectiveSite(site.stack, site.via, site.evaluating, self._surroundings(tuple(site.stack)))
                )
            indices[site.number] = sites[name]
        for group in (one for one in described if isinstance(one, ProcessGroupInfo) and rings.get(one.ring)):
            rows = {
                CollectiveRow(
                    number,
                    digest,
                    indices.get(site, 0),
                    descriptions.setdefault(text, len(descriptions)),
                    StepCounters(*tally),
                )
                for number, digest, site, tally, text in read_calls(rings[group.ring])
            }
            whose = int(path.suffixes[0][1:]), group.job, group.rank, group.world_size, group.name, group.members
            table.logs.append(CollectiveLog(*whose, packed(rows), *read_header(rings[group.ring])))

    def new_groups_differ(self) -> bool:
        """Whether the ranks have made different calls of new_group."""
        table = self.read()
        made: dict[int, object] = {log.rank: None for log in table.logs}
        for log in table.logs:
            if log.name == NEW_GROUP:
                made[log.rank] = CollectiveHistory(log, table).digests[-1:].tobytes()
        return len(set(made.values())) > 1

    def ranks_with_unmatched_calls(self) -> set[int]:
        """Return the ranks that have made a collective which another rank of its group has not made."""
        table, groups, found = self.read(), defaultdict(list), set()
        for log in table.logs:
            groups[log.job, log.name, tuple(log.members)].append(CollectiveHistory(log, table))
        for histories in groups.values():
            latest = {(one.count, one.digests[-1:].tobytes()) for one in histories}
            for one in histories:
                is_alone = len(histories) < len(one.log.members or range(one.log.world_size))
                others = latest - {(one.count, one.digests[-1:].tobytes())}
                if one.count and (is_alone or any(count <= one.count for count, _ in others)):
                    found.add(one.rank)
        return found
