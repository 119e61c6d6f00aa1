"""Who each process was, and what became of it."""

import time
from collections import defaultdict
from pathlib import Path

from ddprepro.evidence.events import Event, read_events, read_frames, read_published
from ddprepro.evidence.model import Learning, Process, Raised, Replica
from ddprepro.text import printable

_MOST_EXCEPTIONS_EACH = 20


def read_processes(folder: Path, returncode: int | None, base: Path) -> list[Process]:
    """`returncode` is that of the command itself, which no probed process reaps."""
    facts: dict[int, dict[str, Event]] = defaultdict(dict)
    raised: dict[tuple[int, str], list[Raised]] = defaultdict(list)
    for event in read_events(folder):
        if event["event"] not in ("raised", "thread_raised"):
            facts[event.get("child") or event["pid"]].setdefault(event["event"], event)
        elif len(raised[event["pid"], event["event"]]) < _MOST_EXCEPTIONS_EACH:
            frames = read_frames(event["frames"], base)
            raised[event["pid"], event["event"]].append(
                Raised(printable(event["type"]), printable(event["message"]), frames, event["time"])
            )

    started = sorted((pid for pid in facts if "start" in facts[pid]), key=lambda pid: facts[pid]["start"]["time"])
    processes: dict[int, Process] = {}
    for pid in started:
        own = facts[pid]
        process = Process(
            built_ddp="ddp" in own,
            steps=read_published(folder, pid, "steps") or 0,
            learning=_read_learning(folder, pid),
            raised=raised[pid, "raised"],
            raised_in_threads=raised[pid, "thread_raised"],
        )
        # A fork server's children are launched by one process and born of another.
        parent = own["launched"]["pid"] if "launched" in own else own["start"]["parent"]
        _assign_role(process, own, processes.get(parent), is_first=not processes)
        if "reaped" in own:
            process.returncode, process.ended_at = own["reaped"]["returncode"], own["reaped"]["time"]
        elif not processes:
            process.returncode, process.ended_at = returncode, time.time()
        processes[pid] = process
    _mark_replaced(processes, {pid: facts[pid]["start"] for pid in started})
    return list(processes.values())


def _mark_replaced(processes: dict[int, Process], starts: dict[int, Event]) -> None:
    """torchrun counts its restarts, except those for a change of nodes; then it is the parent of both attempts."""
    ranks = {
        pid: start for pid, start in starts.items() if processes[pid].role == "rank" and start["restarts"] is not None
    }
    most_restarts = max((start["restarts"] for start in ranks.values()), default=0)
    last_start = {start["parent"]: start["time"] for start in ranks.values() if start["parent"] in processes}
    for pid, start in ranks.items():
        process = processes[pid]
        has_successor = bool(process.returncode) and process.ended_at < last_start.get(start["parent"], 0)
        process.replaced = start["restarts"] < most_restarts or has_successor


def _read_learning(folder: Path, pid: int) -> Learning:
    facts = read_published(folder, pid, "learning")
    if facts is None:
        return Learning(unreadable=True)
    replicas = [Replica(**replica) for replica in facts.pop("replicas")]
    return Learning(replicas=replicas, **facts)


def _assign_role(process: Process, own: dict[str, Event], parent: Process | None, is_first: bool) -> None:
    child = own.get("child", {})
    under_rank = parent is not None and parent.role in ("rank", "worker")
    if "joined" in own:
        process.role, process.rank = "rank", own["joined"]["rank"]
        process.world_size, process.backend = own["joined"]["world_size"], own["joined"]["backend"]
    elif child.get("loader_worker") or ("launched" in own and under_rank and not child):
        process.role = "worker"
    elif child.get("spawn_index") is not None:
        process.role, process.rank = "rank", child["spawn_index"]
    elif own["start"]["launched_rank"] is not None and not under_rank and (is_first or _is_launcher(parent)):
        process.role, process.rank = "rank", own["start"]["launched_rank"]
    elif "launched" in own and not under_rank:
        process.role = "rank"  # it died while importing or unpickling, before it learnt its number
    elif is_first:
        process.role = "launcher"
    if process.role == "rank" and parent and parent.role == "helper":
        parent.role = "launcher"


def _is_launcher(process: Process | None) -> bool:
    return process is not None and process.role in ("launcher", "helper")
