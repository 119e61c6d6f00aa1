"""Every rank is blocked in a distributed call.

Either ddprepro has proved that nothing can release them, or the job has stalled in this state. The finding gives each
rank's call and line. This rule applies when the recorded collectives do not show the cause, as with `send` and `recv`,
or under `attach`. Under `check`, `wait()` on the handle of an asynchronous call counts as a distributed call. `attach`
cannot tell it from any other native `wait()`.

In Flight Recorder dumps, this rule finds ranks whose unfinished calls wait for each other, as when they use two process
groups in different orders.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.desync import Desync, find_desync
from ddprepro.check.hangs.dump_blockers import report_cycle
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_in_training_step, is_point_to_point
from ddprepro.evidence.recording import Recording


def _explain(desync: Desync) -> tuple[RankState, str]:
    """Return the state of the rank whose line the user should look at, and the reason."""
    states = desync.states
    if transfers := list(filter(is_point_to_point, states)):
        return transfers[0], "A send or recv returns only when the peer rank calls the matching recv or send."
    if len({(state.call, state.frame) for state in states}) == 1:
        advice = "Compare the process group, the source rank and the number of calls."
        return states[0], f"The ranks are on the same line, but their calls do not match. {advice}"
    if all(map(is_in_training_step, states)):
        return states[0], "The ranks are in different parts of their training steps."
    suspect = min(desync.rank_sets, key=lambda rank_set: (is_in_training_step(rank_set.state), len(rank_set.ranks)))
    return suspect.state, "The ranks are in different collectives. Some ranks skipped one, or their order differs."


def find(recording: Recording) -> Iterator[RuleResult]:
    desync = find_desync(recording)
    if desync and not desync.mismatch:
        state, reason = _explain(desync)
        yield desync.to_result(state.frame.location, reason)
    elif not desync:
        yield from filter(None, [report_cycle(recording)])


RULE = Rule(
    kind="hang",
    title="Every rank is waiting for another rank",
    checks="deadlock",
    needs=required_evidence.DEADLOCK_PROOF,
    supersedes=("stalled", "time_limit_passed"),
    example="""\
deadlock at train.py:13
  Every rank is waiting for another rank. ddprepro killed the job.
  ranks 0-1 in recv at train.py:13: dist.recv(torch.ones(1), 1 - rank)
  A send or recv returns only when the peer rank calls the matching recv or send.""",
)
