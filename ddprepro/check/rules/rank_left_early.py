from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording
from ddprepro.text import name_ranks


def find(recording: Recording) -> Iterator[RuleResult]:
    failure = first_failure(recording)
    if not (failure and failure.process.role == "rank" and failure.after_effect):
        return
    ranks = [process for process in recording.processes if process.world_size and not process.replaced]
    finished = [process.rank for process in ranks if process.rank is not None and process.returncode == 0]
    is_one_job = len({process.rank for process in ranks}) == len(ranks)  # or else those may be of an earlier one
    if finished and is_one_job and failure.after_effect.id == "peer_gone":
        evidence = [f"{name_ranks(finished)} ended with exit status 0 while this one still needed it"]
        yield RuleResult(failure.describe(), failure.location, evidence)


RULE = Rule(
    id="rank_left_early",
    kind="failure",
    title="A rank finished while another still needed it",
    explanation="""\
A rank lost its connection to a peer that had ended with exit status 0, and the record of their collectives does not
say why, as with `send` and `recv`. Look for shards of different lengths (`uneven_inputs`), a decision to stop that one
rank made alone (`early_stop_one_rank`), or a call under `if rank == 0` (`rank0_only_collective`).""",
    checks="exceptions",
    needs=required_evidence.EXCEPTIONS,
    supersedes=("job_failed",),
    example="""\
rank_left_early at train.py:17
  RuntimeError in rank 0 at train.py:17: ... by peer ...
  rank 1 ended with exit status 0 while this one still needed it""",
    find=find,
)
