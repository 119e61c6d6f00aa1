"""The job had not finished by the time limit, and no deadlock was proved.

The finding shows where each rank was. If all ranks were waiting, it also says why ddprepro could not prove a deadlock.
The job may only have been slow.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.evidence.recording import Recording


def find(recording: Recording) -> Iterator[RuleResult]:
    node, states = recording.deciding_node, recording.rank_states
    if node.ending == "timeout" and not recording.deadlock:
        message = "The job was still running when --timeout expired. No deadlock was proved."
        evidence = describe_rank_states(states)
        if all(state.call for state in states):
            evidence += [f"This may not be a deadlock: {doubt}." for doubt in node.doubts]
        location = states[0].frame.location if states else None
        yield RuleResult(message, location, evidence)


RULE = Rule(
    kind="hang",
    title="The job was still running when --timeout expired",
    checks="",
    needs=required_evidence.PROBE,
    example="""\
time_limit_passed at train.py:3
  The job was still running when --timeout expired. No deadlock was proved.
  rank 0 at train.py:3: time.sleep(600)""",
)
