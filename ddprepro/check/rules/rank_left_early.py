"""A rank lost its connection to a peer that had exited with status 0.

The recorded collectives do not show why, as with `send` and `recv`. Look for data shards of different lengths
(`uneven_inputs`), a decision to stop that only one rank made (`early_stop_one_rank`), or a call inside `if rank == 0`
(`rank0_only_collective`).
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure
from ddprepro.check.hangs.final_stall import finished_ranks
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording
from ddprepro.text import format_ranks


def find(recording: Recording) -> Iterator[RuleResult]:
    """Yield a result if a rank lost its peer. If the command ran several jobs, the exits may be from an earlier one."""
    failure = first_failure(recording)
    if not (failure and failure.process.role == "rank" and failure.secondary_error):
        return
    ranks = [process.rank for process in recording.processes if process.world_size and not process.was_restarted]
    is_single_job = len(set(ranks)) == len(ranks)
    finished = finished_ranks(recording)
    if finished and is_single_job and failure.secondary_error.id == "peer_gone":
        reason = f"{format_ranks(finished).capitalize()} exited with status 0 while this rank was still communicating."
        yield RuleResult(failure.describe(), failure.location, [reason], suspect_ranks=sorted(finished))


RULE = Rule(
    kind="failure",
    title="A rank exited while another rank still needed it",
    checks="exceptions",
    needs=required_evidence.EXCEPTIONS,
    supersedes=("job_failed",),
    example="""\
rank_left_early at train.py:17
  RuntimeError in rank 0 at train.py:17: ... by peer ...
  Rank 1 exited with status 0 while this rank was still communicating.""",
)
