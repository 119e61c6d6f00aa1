from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ddprepro.check import required_evidence
from ddprepro.check.replicas.group_by_model import of_the_first_job
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import FileSaved
from ddprepro.text import name_ranks

_IF_MEANT = "If the ranks are meant to write this file one after another, pass `--ignore same_file_written`."
Saves = list[tuple[int, LoggedEvent[FileSaved]]]  # with the rank of each, earliest first


def _updates_the_file(saves: Saves) -> bool:
    """Return True if each rank read the file after the rank before it had saved it."""
    changes = [(earlier, later) for (one, earlier), (other, later) in pairwise(saves) if one != other]
    return all((later.event.read_at or 0) > earlier.time for earlier, later in changes)


def _fault(file: str, saves: Saves) -> RuleResult | None:
    between_collectives: dict[int | None, Saves] = defaultdict(list)
    for rank, seen in saves:
        between_collectives[seen.event.collectives].append((rank, seen))
    at_once = next((some for some in between_collectives.values() if len({rank for rank, _ in some}) > 1), None)
    by_rank = {rank: seen.event for rank, seen in at_once or saves}
    message, location = f"{name_ranks(by_rank)} each save to {file}", location_of(by_rank[min(by_rank)].position)
    if at_once and not _updates_the_file(at_once):
        return RuleResult(
            message, location, ["the file is whichever rank's came last, or a mixture if they wrote at once"]
        )
    if at_once:
        why = "each rank reads the file first, but no collective keeps them from doing so at the same time"
    elif _updates_the_file(saves):
        return None
    else:
        why = "they save one after another, so the file keeps only what the last rank saved"
    return RuleResult(message, location, [why], is_advice=True, fix=_IF_MEANT)


def find(recording: Recording) -> Iterator[RuleResult]:
    writers: dict[tuple[int, str, int], Saves] = defaultdict(list)
    for rank, seen in sorted(of_the_first_job(recording, FileSaved), key=lambda save: save[1].time):
        writers[seen.node, seen.event.file, seen.event.steps].append((rank, seen))
    found = [_fault(file, saves) for (_, file, _), saves in writers.items() if len({rank for rank, _ in saves}) > 1]
    faults: dict[str | None, RuleResult] = {}
    for fault in sorted(filter(None, found), key=lambda fault: fault.is_advice):
        faults.setdefault(fault.location, fault)
    yield from faults.values()


RULE = Rule(
    id="same_file_written",
    kind="silent",
    title="Several ranks save to one path",
    explanation="""\
Ranks of one node saved to the same file, after the same number of optimizer steps and with no collective between
the saves. Ranks on different nodes are not compared, since each may have its own disk.

Ranks that take turns, with a collective between their saves, get advice only. They get nothing if each of them also
reads the file before it saves.""",
    fix="Save on rank 0 only, with a barrier before any rank reads it. What differs by rank needs a file for each.",
    checks="saved files",
    needs=required_evidence.SAVES,
    example="""\
same_file_written at train.py:14
  ranks 0-1 each save to model.pt
  the file is whichever rank's came last, or a mixture if they wrote at once
  Fix: Save on rank 0 only, with a barrier before any rank reads it. What differs by rank needs a
  file for each.""",
    find=find,
)
