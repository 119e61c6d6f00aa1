"""Adding to a log's diagnosis what the rules find in Flight Recorder dumps and in py-spy's stacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ddprepro.catalog.selection import CatalogItem
from ddprepro.check.analysis import analyse
from ddprepro.check.hangs.collective_matching import grouped
from ddprepro.check.hangs.collective_table import describe_arguments
from ddprepro.check.record.flight_recorder import DumpReader
from ddprepro.check.record.py_spy_text import read_stacks
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote
from ddprepro.diagnose.reading.dump_detection import Snapshots
from ddprepro.errors import UsageError
from ddprepro.evidence.collectives import CollectiveHistory, CollectiveTable
from ddprepro.evidence.model import Stall
from ddprepro.evidence.rank_states import describe_rank_states, is_waiting
from ddprepro.evidence.recording import Node, Recording
from ddprepro.text import name_ranks

_MAX_NOTES = 8


def _node(snapshots: Snapshots, base: Path) -> Node:
    reader = DumpReader(base)
    for name in snapshots.dumps:
        reader.add(name)
    calls, remarks = reader.table(), list(dict.fromkeys(reader.remarks))
    waits, are_numbered = read_stacks(snapshots.stacks, base)
    if calls.logs and not calls.sites and not (waits or snapshots.has_logs):
        raise UsageError("the dumps list no call; set TORCH_FR_BUFFER_SIZE=2000 before the job starts")
    if any(log.unfinished for log in calls.logs):
        remarks.append("that the job is stuck: dumps show one moment, and a rank that is behind may only be slow")
    elif waits and calls.logs:
        calls, remarks = CollectiveTable(), [*remarks, "the dumps, which have no unfinished call to go with the stacks"]
    if waits and calls.logs and not are_numbered:
        waits, remarks = [], [*remarks, "py-spy's stacks: to go with dumps, each needs a file such as rank0.txt"]
    elif len(waits) > 1 and not are_numbered:
        remarks.append("the ranks' own numbers, which py-spy does not print: these go by file, then process id")
    if not (calls.logs or waits or snapshots.has_logs or snapshots.stacks):
        raise UsageError(f"cannot read {remarks[0]}")
    # One look cannot show that a job stands still, so there must at least be a rank that waits.
    is_held_up = any(is_waiting(wait) or wait.inside or wait.progress.accelerated for wait in waits)
    if is_held_up:
        remarks.append("that the job is stuck: one look cannot show it, and ddprepro attach watches for longer")
    stalls = [Stall(waits, 0.0, is_long=True)] * is_held_up
    return Node("attached", calls=calls, waits=waits, stalls=stalls, remarks=remarks)


def _unfinished(calls: CollectiveTable) -> Iterator[str]:
    lasts = [(log.rank, CollectiveHistory(log, calls).call(log.unfinished)) for log in calls.logs if log.unfinished]
    made = [(rank, call) for rank, call in lasts if call]
    for same in grouped(made, lambda pair: (pair[1].number, pair[1].identity))[:_MAX_NOTES]:
        call, ranks = same[0][1], name_ranks(rank for rank, _ in same)
        at = f" at {call.site.frame.location}" if call.site.stack else ""
        yield f"On {ranks}, call {call.number} is not known to have completed: {describe_arguments(call)}{at}."


def _without_a_finding(node: Node, checked: list[str]) -> Iterator[str]:
    if node.calls.logs:
        is_compared = any("calls" in what for what in checked)
        yield "The dumps show no call that cannot meet." if is_compared else "One dump alone cannot be compared."
        yield from _unfinished(node.calls)
    if node.waits:
        yield f"No rank is in a distributed call: {'; '.join(describe_rank_states(node.waits))}."
    elif not node.calls.logs and not node.remarks:
        yield "py-spy's text holds no rank, only a launcher or workers; dump each rank, or run: ddprepro attach PID"


def with_snapshots(diagnosis: Diagnosis, snapshots: Snapshots, catalog: Sequence[CatalogItem]) -> Diagnosis:
    node = _node(snapshots, Path.cwd())
    report, source = analyse(Recording([node]), catalog), [*snapshots.dumps, *snapshots.stacks][0]
    cases = {known.id: known for known in catalog}
    matches = [
        Match(cases[one.case], "likely", [Quote(0, 0, 0, source, one.message)], one.location, None, [], 1)
        for one in report.findings
        if one.case in cases and not any(match.case.id == one.case for match in diagnosis.matches)
    ]
    notes = [Note("snapshot", text) for text in _without_a_finding(node, report.checked) if not report.findings]
    notes += [Note("advice", f"Advice: {one.message}; {one.evidence[0]}") for one in report.advice]
    notes += [Note("not_checked", f"Not checked: {text}") for text in report.not_checked[: _MAX_NOTES + 1]]
    is_firm = [match for match in diagnosis.matches if match.confidence != "possible"]
    # A hang's text can only list the cases that it might be, and the calls tell better.
    kept = is_firm if report.findings else diagnosis.matches
    return replace(diagnosis, matches=kept + matches, notes=diagnosis.notes + notes, findings=report.findings)
