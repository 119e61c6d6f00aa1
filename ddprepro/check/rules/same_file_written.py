"""Several ranks on one node saved to the same file, after the same number of optimizer steps.

No collective separated the saves, so they may have happened at the same time. Ranks on different nodes are not
compared, because each node may have its own disk.

If the ranks take turns, with a collective between their saves, this rule gives only advice. It reports nothing if each
of them also reads the file before it saves.
"""

from collections.abc import Iterator
from itertools import pairwise

from ddprepro.check import required_evidence
from ddprepro.check.grouping import group_by
from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import FileSaved
from ddprepro.text import format_ranks

_ADVICE_FIX = "If the ranks are meant to write this file one after another, pass `--ignore same_file_written`."
Saves = list[tuple[int, LoggedEvent[FileSaved]]]  # (rank, event) pairs, earliest first


def _has_several_ranks(saves: Saves) -> bool:
    return len({rank for rank, _ in saves}) > 1


def _is_read_before_each_save(saves: Saves) -> bool:
    """Return True if each rank read the file after the previous rank had saved it."""
    handovers = [(earlier, later) for (rank, earlier), (next_rank, later) in pairwise(saves) if rank != next_rank]
    return all((later.event.read_at or 0) > earlier.time for earlier, later in handovers)


def _result_for(saves: Saves) -> RuleResult | None:
    """Return the result for the saves of one file on one node after the same step."""
    concurrent = next(filter(_has_several_ranks, group_by(saves, lambda save: save[1].event.collectives)), None)
    by_rank = {rank: logged.event for rank, logged in concurrent or saves}
    first = by_rank[min(by_rank)]
    message = f"The file {first.file} is saved by each of {format_ranks(by_rank)}."
    location = location_of(first.position)
    if concurrent and not _is_read_before_each_save(concurrent):
        effect = "It keeps only the last rank's data, or a mixture if the ranks wrote at the same time."
        return RuleResult(message, location, [effect])
    if concurrent:
        effect = "Each rank reads the file first, but no collective stops two ranks from doing so at the same time."
    elif _is_read_before_each_save(saves):
        return None
    else:
        effect = "The ranks save one after another, so the file keeps only the last rank's data."
    return RuleResult(message, location, [effect], is_advice=True, fix=_ADVICE_FIX)


def find(recording: Recording) -> Iterator[RuleResult]:
    saves = sorted(first_job_events(recording, FileSaved), key=lambda save: save[1].time)
    saves_by_file = group_by(saves, lambda save: (save[1].node, save[1].event.file, save[1].event.steps))
    results = filter(None, map(_result_for, filter(_has_several_ranks, saves_by_file)))
    # Each line is reported once, as a finding rather than as advice.
    for same_line in group_by(sorted(results, key=lambda result: result.is_advice), lambda result: result.location):
        yield same_line[0]


RULE = Rule(
    kind="silent",
    title="Several ranks save to the same file",
    fix="Save only on rank 0, and call `barrier()` before any rank reads it. Save per-rank state to separate files.",
    checks="checkpoint writes",
    needs=required_evidence.CHECKPOINT_WRITES,
    example="""\
same_file_written at train.py:14
  The file model.pt is saved by each of ranks 0-1.
  It keeps only the last rank's data, or a mixture if the ranks wrote at the same time.
  Fix: Save only on rank 0, and call `barrier()` before any rank reads it. Save per-rank state to
  separate files.""",
)
