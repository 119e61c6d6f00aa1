"""Simulates the ranks of an NCCL job, and writes the Flight Recorder dumps that they would leave when the job hangs.

Each host issues its calls without waiting, up to the end of the step. Each device runs them one at a time, and a call
completes once every rank that takes part has reached it. The keys are those of torch's FlightRecorderDetail.hpp.
"""

import json
import pickle
from collections import Counter
from typing import NamedTuple

STEPS = 4


class Call(NamedTuple):
    """A collective of all `ranks` of a group, or a transfer from the first of `ranks` to the second."""

    group: str
    operation: str
    ranks: tuple


def parallel_job(tensor, data, pipeline):
    """Return the process groups of a job with three kinds of parallelism, and the calls of one step in their order."""
    stages = [[[(p * data + d) * tensor + t for t in range(tensor)] for d in range(data)] for p in range(pipeline)]
    groups = {"0": ("default_pg", tuple(range(tensor * data * pipeline)))}

    def group(description, ranks):
        name = next((name for name, known in groups.items() if known == (description, tuple(ranks))), str(len(groups)))
        return groups.setdefault(name, (description, tuple(ranks))) and name

    calls = []
    for order, operation in (range(pipeline), "_all_gather_base"), (range(pipeline)[::-1], "_reduce_scatter_base"):
        for index, stage in enumerate(order):
            calls += [Call(group("TENSOR", ranks), operation, tuple(ranks)) for ranks in stages[stage] if tensor > 1]
            for d, t in ((d, t) for d in range(data) for t in range(tensor) if index + 1 < pipeline):
                name = group("PIPELINE", [other[d][t] for other in stages])
                calls.append(Call(name, "transfer", (stages[stage][d][t], stages[order[index + 1]][d][t])))
    for ranks in (ranks for stage in stages for ranks in zip(*stage, strict=True) if data > 1):
        calls.append(Call(group("DATA", ranks), "all_reduce", ranks))
    return groups, [*calls, Call("0", "all_reduce", groups["0"][1])]


def simulate(groups, step, stopped_hosts=None, stopped_devices=None):
    """Return each rank's calls, how many of them it has issued, and how many have completed, once nothing moves.

    The two dictionaries give the number of calls after which a rank's host or device stops.
    """
    world = groups["0"][1]
    numbered = list(enumerate(step * STEPS))
    programs = {rank: [item for item in numbered if rank in item[1].ranks] for rank in world}
    completed = dict.fromkeys(world, 0)

    def issued(rank):
        per_step = len(programs[rank]) // STEPS
        end_of_step = min(len(programs[rank]), (completed[rank] // per_step + 1) * per_step)
        return min(end_of_step, (stopped_hosts or {}).get(rank, end_of_step))

    def is_at(rank, item):
        is_running = completed[rank] < min(issued(rank), (stopped_devices or {}).get(rank, len(programs[rank])))
        return is_running and programs[rank][completed[rank]] == item

    for item in numbered:
        if all(is_at(rank, item) for rank in item[1].ranks):
            completed.update({rank: completed[rank] + 1 for rank in item[1].ranks})
    return {rank: ([call for _, call in programs[rank]], issued(rank), completed[rank]) for rank in world}


def _dump_of(rank, groups, calls, completed, started, only_active):
    own_groups = [name for name, (_, members) in groups.items() if rank in members]
    collectives, transfers, entries, statuses = Counter(), Counter(), [], {}
    for index, call in enumerate(calls):
        description, members = groups[call.group]
        is_p2p, name = call.operation == "transfer", call.operation
        (transfers if is_p2p else collectives)[call.group] += 1
        if is_p2p:
            source, target = map(members.index, call.ranks)
            name = f"send {source}->{target}" if rank == call.ranks[0] else f"recv {target}<-{source}"
        pg_id = own_groups.index(call.group)
        status = statuses.setdefault(str(pg_id), {"last_completed_collective": -1, "last_started_collective": -1})
        status["last_enqueued_collective"] = (transfers if is_p2p else collectives)[call.group]
        if index < completed:
            status["last_completed_collective"] = status["last_enqueued_collective"]
        entry = {
            "record_id": index,
            "pg_id": pg_id,
            "process_group": (call.group, description),
            "collective_seq_id": collectives[call.group],
            "p2p_seq_id": transfers[call.group],
            "profiling_name": f"nccl:{name}",
            "input_sizes": [[8]],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [[8]],
            "output_dtypes": ["BFloat16"],
            "state": "completed" if index < completed else "started" if index < started else "scheduled",
            "retired": index < completed,
            "is_p2p": is_p2p,
        }
        entries += [] if only_active and index < completed else [entry]
    used = [name for name in own_groups if str(own_groups.index(name)) in statuses]
    config = {name: {"name": name, "desc": groups[name][0], "ranks": str(list(groups[name][1]))} for name in used}
    return {"version": "2.10", "pg_config": config, "pg_status": statuses, "entries": entries}


def write_simulated_dumps(folder, groups, states, only_active=False, as_json=False, started=None):
    """Write one dump for each rank. `started` gives the ranks that have started their first unfinished call."""
    folder.mkdir(exist_ok=True)
    for rank, (calls, issued, completed) in states.items():
        dump = _dump_of(rank, groups, calls[:issued], completed, completed + (rank in (started or ())), only_active)
        if as_json:  # torch sorts the keys, writes each status as text, and leaves out an empty list of entries.
            dump["pg_status"] = {key: {k: str(n) for k, n in row.items()} for key, row in dump["pg_status"].items()}
            dump = {key: value for key, value in dump.items() if value != []}
        data = json.dumps(dump, sort_keys=True).encode() if as_json else pickle.dumps(dump, 2)
        (folder / f"comm_lib_trace_rank_{rank}").write_bytes(data)
    return folder
