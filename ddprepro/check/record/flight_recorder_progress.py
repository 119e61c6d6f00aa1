"""Working out from one rank's Flight Recorder dump how far it got in each process group, and what had not completed.

A dump may list only the calls that had not completed, as it does if TORCH_INCLUDE_ONLY_ACTIVE is set.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from ddprepro.check.grouping import group_by
from ddprepro.check.record.flight_recorder_file import DEFAULT_GROUP, Dump, DumpEntry
from ddprepro.evidence.unfinished_calls import DumpedGroup
from ddprepro.probe.collective_names import canonical_collective_name
from ddprepro.text import one_line

_MIN_EARLIER_USES = 2
_SEND_OR_RECV = re.compile(r"(send|recv)\w* \d{1,6}(?:->|<-)(\d{1,6})")
_PARTS_OF_UNEVEN_COLLECTIVES = {"_broadcast_oop": "all_gather", "_reduce_oop": "reduce_scatter"}


def _call_key(entry: DumpEntry) -> tuple[object, ...]:
    """Return a value that is equal for the entries that NCCL has coalesced into one call."""
    is_numbered = entry.profiling_name.startswith("nccl") and (entry.p2p_seq_id or not entry.is_p2p)
    return (entry.pg_id, entry.collective_seq_id, entry.is_p2p and entry.p2p_seq_id) if is_numbered else (id(entry),)


def _merge_parts(parts: list[DumpEntry]) -> Iterator[DumpEntry]:
    """Yield the entries of one call: a single entry for a collective, and one for each send or receive.

    NCCL records each part of a coalesced call as "scheduled" and never updates it. A last entry has the real state. If
    that entry is missing, it had completed, and the dump lists only the calls that had not.
    """
    first, last = parts[0], parts[-1]
    if len(parts) == 1 and first.operation not in _PARTS_OF_UNEVEN_COLLECTIVES:
        yield first
        return
    update: dict[str, object] = {"state": last.state if last.operation.endswith("coalesced") else "completed"}
    if first.is_p2p:
        yield from (part.model_copy(update=update) for part in parts if not part.operation.endswith("coalesced"))
    elif operation := _PARTS_OF_UNEVEN_COLLECTIVES.get(first.operation):  # The sizes differ between the ranks.
        yield first.model_copy(
            update=update | {"profiling_name": f"nccl:{operation}", "input_sizes": [], "output_sizes": []}
        )
    else:
        yield first.model_copy(update=update)


def merge_coalesced(dump: Dump) -> list[DumpEntry]:
    """Return the entries with the true state of each coalesced call, such as an all_gather of uneven tensors.

    Without its last entry, a batch of one send looks like a plain send. The group's status tells them apart: if it says
    that a send has completed which is still listed, then the entries up to that one are only parts.
    """
    entries = [entry for parts in group_by(dump.entries, _call_key) for entry in _merge_parts(parts)]
    completed = {pg_id: status.last_completed_collective for pg_id, status in dump.pg_status.items()}
    transfers = [entry for entry in dump.entries if entry.is_p2p and entry.state == "scheduled" and entry.p2p_seq_id]
    batched = {entry.pg_id for entry in transfers if entry.p2p_seq_id == completed.get(entry.pg_id)}
    return [
        entry.model_copy(update={"state": "completed"})
        if entry.is_p2p and entry.pg_id in batched and entry.p2p_seq_id <= completed[entry.pg_id]
        else entry
        for entry in entries
    ]


def _overdue_groups(entries: list[DumpEntry]) -> set[str]:
    """Return the groups for which the calls since the rank last used them are unlike those between any earlier uses."""
    calls = [(entry.group_name, entry.operation) for entry in entries]
    overdue = set()
    for indices in group_by(range(len(calls)), lambda index: calls[index][0]):
        since_last = calls[indices[-1] + 1 :]
        gaps = [(start + 1, end) for start, end in pairwise(indices)]
        is_usual = any(
            end - start >= len(since_last) and calls[start : start + len(since_last)] == since_last
            for start, end in gaps
        )
        if len(gaps) >= _MIN_EARLIER_USES and not is_usual:
            overdue.add(calls[indices[0]][0])
    return overdue


def collective_name(entry: DumpEntry) -> str | None:
    return None if entry.is_p2p else canonical_collective_name(entry.operation)


def direction_and_peer(entry: DumpEntry, members: list[int]) -> tuple[str, int] | None:
    """Return "send" or "recv" and the peer's global rank. An entry names the peer by its rank in the process group."""
    match = _SEND_OR_RECV.match(entry.operation)
    return (match[1], members[int(match[2])]) if match and int(match[2]) < len(members) else None


def _group_ids(dump: Dump) -> dict[str, int]:
    """Return the pg_id of each process group for which it is known, by the group's name.

    Only entries give both. But torch gives out numeric names and ids in the same order, so they can also be paired.
    """
    known = {DEFAULT_GROUP: 0} | {entry.group_name: entry.pg_id for entry in dump.entries}
    names = [name for name in dump.pg_config if re.fullmatch(r"[0-9]{1,9}", name)]
    if not len(names) == len(dump.pg_config) == len(dump.pg_status):
        return known
    paired = dict(zip(sorted(names, key=int), sorted(dump.pg_status), strict=True))
    return paired | known if all(paired.get(name, pg_id) == pg_id for name, pg_id in known.items()) else known


def describe_groups(dump: Dump, entries: list[DumpEntry], last_listed: dict[str, int]) -> dict[str, DumpedGroup]:
    """Return the rank's process groups by name. `last_listed` has the latest collective of those that have entries."""
    ids, overdue, groups = _group_ids(dump), _overdue_groups(entries), {}
    for name in {DEFAULT_GROUP, *dump.pg_config, *last_listed}:
        status = dump.pg_status.get(ids.get(name, -1))
        last_issued = last_listed.get(name, max(0, status.last_enqueued_collective) if status else 0)
        description = one_line(dump.pg_config[name].desc, 64) if name in dump.pg_config else ""
        description = "" if description in ("undefined", "default_pg") else description
        groups[name] = DumpedGroup(description, dump.members(name), last_issued, name in last_listed, name in overdue)
    return groups


def omits_unfinished_calls(dump: Dump) -> bool:
    """Return True if the status shows unfinished calls but there is no entry, as without includeCollectives."""
    statuses = dump.pg_status.values()
    is_busy = any(status.last_enqueued_collective > max(0, status.last_completed_collective) for status in statuses)
    return is_busy and not dump.entries
