from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.evidence.recording import Recording


def find(recording: Recording) -> Iterator[RuleResult]:
    node, waits = recording.deciding_node, recording.waits
    if node.ending == "timeout" and not recording.deadlock:
        doubts = node.doubts if all(wait.call for wait in waits) else []
        location = waits[0].frame.location if waits else None
        yield RuleResult(
            "the time limit passed, with no deadlock proved", location, describe_rank_states(waits) + doubts
        )


RULE = Rule(
    id="time_limit_passed",
    kind="hang",
    title="The job was still running at --timeout",
    explanation="""\
This gives where each rank was, and, if all were waiting, what kept that from being a proof. The job may only have
been slow.""",
    checks="",
    needs=required_evidence.PROBE,
    example="""\
time_limit_passed at train.py:3
  the time limit passed, with no deadlock proved
  rank 0 at train.py:3: time.sleep(600)""",
    find=find,
)
