"""Reading the ring buffers in which the ranks log their collectives, from the scratch folder into a table."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from ddprepro.check.record.scratch_and_sources import JobFiles
from ddprepro.evidence import collectives
from ddprepro.evidence.collectives import CollectiveArguments, CollectiveLog, CollectiveTable, DictKeys
from ddprepro.evidence.events import parse_json, validate_as
from ddprepro.probe.collective_ring_buffer import StepCounters, read_entries, read_header
from ddprepro.probe.protocol import CallSite, Frame, KeySet, ProcessGroupInfo
from ddprepro.text import printable

_SiteKey = tuple[tuple[Frame, ...], str, bool, tuple[str, ...]]  # the fields of a CallSite after its number
_KEY_SET_FIELD = 8  # among the fields of a collective's text


def _read_names_file(path: Path, base: Path) -> Iterator[ProcessGroupInfo | CallSite | KeySet]:
    """Yield the process groups, call sites and sets of keys that a rank's ring buffers refer to by number."""
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # The probe is still writing this line.
            data = parse_json(line, base)
            if "keys" in data:
                yield validate_as(KeySet, data)
            else:
                yield validate_as(ProcessGroupInfo, data) if "ring" in data else validate_as(CallSite, data)


@functools.lru_cache(1024)
def _split_key_set(text: bytes) -> tuple[bytes, int]:
    """Return a collective's text without the number of its KeySet, which differs between ranks, and that number."""
    fields = text.split(b"\t", _KEY_SET_FIELD + 1)
    number = int(fields.pop(_KEY_SET_FIELD))
    return b"\t".join(fields), number


def _parse_arguments(text: bytes, dict_index: int) -> CollectiveArguments:
    fields = printable(text.decode(errors="replace")).split("\t", 8)
    operation, dtype, shape, size, reduce, root, selects, handling, key = fields
    return CollectiveArguments(
        operation, dtype, shape, int(size), reduce, int(root), selects == "1", handling, key, dict_index
    )


def _read_rank(
    path: Path,
    base: Path,
    site_indices: dict[_SiteKey, int],
    argument_indices: dict[tuple[bytes, int], int],
    dict_indices: dict[DictKeys, int],
) -> Iterator[CollectiveLog]:
    """Yield the logs of the rank whose names file is RANK.PID.names, and give an index to each new value in them.

    The probe describes a call site before it logs a collective from there. So the ring buffers are read first, and
    then every site that they refer to is in the names file.
    """
    rings = {int(ring.suffixes[-2][1:]): ring.read_bytes() for ring in path.parent.glob(f"{path.stem}.*.calls")}
    records = list(_read_names_file(path, base))
    index_by_site_number = {}
    for site in (record for record in records if isinstance(record, CallSite)):
        key = tuple(site.stack), site.via, site.evaluating, tuple(site.library_calls)
        index_by_site_number[site.number] = site_indices.setdefault(key, len(site_indices))
    index_by_key_set = {}
    for key_set in (record for record in records if isinstance(record, KeySet)):
        keys = DictKeys(key_set.variable, key_set.is_looped, tuple(key_set.keys))
        index_by_key_set[key_set.number] = dict_indices.setdefault(keys, len(dict_indices))
    for group in (record for record in records if isinstance(record, ProcessGroupInfo) and rings.get(record.ring)):
        rows = set()
        for number, digest, site_number, counters, description in read_entries(rings[group.ring]):
            text, key_set_number = _split_key_set(description)
            arguments = text, index_by_key_set.get(key_set_number, -1)
            site_index = index_by_site_number.get(site_number, 0)
            argument_index = argument_indices.setdefault(arguments, len(argument_indices))
            rows.add(collectives.CollectiveRow(number, digest, site_index, argument_index, StepCounters(*counters)))
        identity = int(path.suffixes[0][1:]), group.job, group.rank, group.world_size, group.name, group.members
        yield CollectiveLog(*identity, collectives.pack_rows(rows), *read_header(rings[group.ring]))


def read_collectives(files: JobFiles) -> CollectiveTable:
    """Return the collectives that the ranks on this node have logged so far."""
    table = CollectiveTable()
    site_indices: dict[_SiteKey, int] = {((), "", False, ()): 0}  # Index 0 stands for an unknown site.
    argument_indices: dict[tuple[bytes, int], int] = {}
    dict_indices: dict[DictKeys, int] = {}
    for path in sorted(files.scratch.glob("*.names")):
        with contextlib.suppress(FileNotFoundError):  # A rank of a later job has removed the file.
            table.logs.extend(_read_rank(path, files.base, site_indices, argument_indices, dict_indices))
    for stack, via, evaluating, library_calls in site_indices:
        flow = files.control_flow_of(stack)
        table.sites.append(collectives.CollectiveSite(list(stack), via, evaluating, flow, list(library_calls)))
    table.arguments.extend(_parse_arguments(*arguments) for arguments in argument_indices)
    table.dicts.extend(dict_indices)
    return table
