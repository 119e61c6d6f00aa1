"""Apply the rules to Flight Recorder dumps and py-spy output, and add the findings to the diagnosis of a log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ddprepro.catalog.selection import CatalogItem
from ddprepro.check.analysis import analyse
from ddprepro.check.grouping import group_by
from ddprepro.check.hangs.collective_matching import compared_ranks
from ddprepro.check.hangs.collective_table import describe_arguments
from ddprepro.check.record.flight_recorder import DumpReader
from ddprepro.check.record.py_spy_text import parse_py_spy_output
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote
from ddprepro.diagnose.reading.dump_detection import HOW_TO_TURN_ON_DUMPS, DumpsAndStacks
from ddprepro.errors import UsageError
from ddprepro.evidence.collectives import CollectiveHistory, CollectiveTable
from ddprepro.evidence.model import Stall
from ddprepro.evidence.rank_states import describe_rank_states, is_waiting
from ddprepro.evidence.recording import Node, Recording
from ddprepro.text import format_ranks

_MAX_NOTES = 8


def _read_as_recording(snapshots: DumpsAndStacks, base: Path) -> Recording:
    """Read the dumps and stacks into the form of a recording. Its node's remarks say what could not be checked.

    A single snapshot cannot show that a job makes no progress. So it counts as a stall only if a rank is waiting.
    """
    reader = DumpReader(base)
    for name in snapshots.dumps:
        reader.add(name)
    table, remarks = reader.table(), list(dict.fromkeys(reader.remarks))
    states, has_rank_numbers = parse_py_spy_output(snapshots.stacks, base)
    dumps = reader.dumped_ranks()
    if dumps and not (reader.has_calls or states or snapshots.has_logs):
        raise UsageError(f"the dumps contain no collective. {HOW_TO_TURN_ON_DUMPS}")
    if any(dump.unfinished for dump in dumps):
        remarks.append("Dumps cannot show that the job is stuck, because a rank that is behind may only be slow.")
    elif states and table.logs:
        table = CollectiveTable()
        remarks.append("The dumps contain no unfinished collective, so only the stacks were used.")
    if states and table.logs and not has_rank_numbers:
        states = []
        remarks.append("The stacks were ignored. To use them with dumps, give each a file name such as rank0.txt.")
    elif len(states) > 1 and not has_rank_numbers:
        remarks.append("py-spy does not print ranks, so they were numbered in the order of files and process ids.")
    if not (table.logs or states or snapshots.has_logs or snapshots.stacks):
        raise UsageError(f"found no usable dump. {remarks[0]}")
    stalls = []
    if any(is_waiting(state) or state.inside or state.progress.accelerated for state in states):
        remarks.append("One stack snapshot cannot show that the job is stuck. Use ddprepro attach to watch for longer.")
        stalls.append(Stall(states, 0.0, is_long=True))
    return Recording([Node("attached", calls=table, waits=states, stalls=stalls, remarks=remarks)], dumps=dumps)


def _describe_unfinished(table: CollectiveTable) -> Iterator[str]:
    """Yield a sentence for each collective that is the first unfinished one of some ranks."""
    firsts = [(log.rank, CollectiveHistory(log, table).get(log.unfinished)) for log in table.logs if log.unfinished]
    unfinished = [(rank, collective) for rank, collective in firsts if collective]
    for alike in group_by(unfinished, lambda pair: (pair[1].number, pair[1].identity))[:_MAX_NOTES]:
        collective, ranks = alike[0][1], format_ranks(rank for rank, _ in alike)
        where = " in a backward pass" if collective.site.via == "backward" else ""
        where += f" at {collective.site.frame.location}" if collective.site.stack else ""
        description = describe_arguments(collective) + where
        yield f"On {ranks}, collective {collective.number} is not known to have completed: {description}."


def _describe_evidence(node: Node, is_compared: bool) -> Iterator[str]:
    """Yield sentences that say what the dumps and stacks show, for use when no rule has a finding."""
    if node.calls.logs:
        yield "The dumps show no incompatible collectives." if is_compared else "A single dump cannot be compared."
        yield from _describe_unfinished(node.calls)
    if node.waits:
        yield f"No rank is in a distributed call: {'; '.join(describe_rank_states(node.waits))}."
    elif not node.calls.logs and not node.remarks:
        yield "The py-spy output has no rank, only a launcher or workers. Dump each rank, or run: ddprepro attach PID"


def add_dump_findings(diagnosis: Diagnosis, snapshots: DumpsAndStacks, catalog: Sequence[CatalogItem]) -> Diagnosis:
    """Return the diagnosis with the findings, matches and notes from the dumps and stacks added.

    The log of a hang can only list possible cases. A finding is better evidence, so it replaces those matches.
    """
    recording = _read_as_recording(snapshots, Path.cwd())
    report = analyse(recording, catalog)
    source = [*snapshots.dumps, *snapshots.stacks][0]
    cases = {item.id: item for item in catalog}
    new_matches = [
        Match(cases[finding.case], "likely", [Quote(0, 0, 0, source, finding.message)], finding.location, None, [], 1)
        for finding in report.findings
        if finding.case in cases and not any(match.case.id == finding.case for match in diagnosis.matches)
    ]
    matches, notes = diagnosis.matches, []
    if report.findings:
        matches = [match for match in matches if match.confidence != "possible"]
    else:
        notes = [
            Note("snapshot", text) for text in _describe_evidence(recording.nodes[0], bool(compared_ranks(recording)))
        ]
    notes += [Note("advice", f"Advice: {advice.message} {advice.evidence[0]}") for advice in report.advice]
    notes += [Note("not_checked", f"Not checked: {text}") for text in report.not_checked[: _MAX_NOTES + 1]]
    log_notes = [note for note in diagnosis.notes if not (note.kind == "dumps" and recording.dumps)]
    return replace(diagnosis, matches=matches + new_matches, notes=log_notes + notes, findings=report.findings)
