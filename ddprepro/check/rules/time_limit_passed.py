"""The job had not finished by the time limit, and no deadlock was proved.

The finding shows where each process was, even if it had not called `init_process_group` yet. If all ranks were
waiting, it also says why ddprepro could not prove a deadlock. The job may only have been slow.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.timeout_positions import describe_other_processes, first_user_frame, ranks_without_snapshots
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.rank_states import describe_rank_states, is_waiting
from ddprepro.evidence.recording import Recording


def find(recording: Recording) -> Iterator[RuleResult]:
    node = recording.deciding_node
    states = sorted(recording.rank_states + ranks_without_snapshots(recording), key=lambda state: state.rank)
    if node.ending == "timeout" and not recording.deadlock:
        message = "The job was still running when --timeout expired. No deadlock was proved."
        evidence = describe_rank_states(states) + describe_other_processes(recording)
        if all(state.call for state in states):
            evidence += [f"This may not be a deadlock: {doubt}." for doubt in node.doubts]
        first = min(states, key=is_waiting, default=None)  # A rank that does not wait is the one to look at.
        yield RuleResult(message, location_of(first.frame if first else first_user_frame(recording)), evidence)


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
