from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.desync import WaitingRanks, find_desync, is_in_a_step, is_point_to_point
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.recording import Recording


def _place_and_remark(parties: list[WaitingRanks]) -> tuple[RankState, str]:
    waits = [party.wait for party in parties]
    if unanswered := list(filter(is_point_to_point, waits)):
        return unanswered[0], "a send or a recv returns only once its peer makes the opposite call"
    if len({(wait.call, wait.frame) for wait in waits}) == 1:
        remark = "the ranks are on one line, but their calls do not match: look at the group, the source and the count"
        return waits[0], remark
    if all(map(is_in_a_step, waits)):
        return waits[0], "the ranks are in different parts of their training steps"
    odd = min(parties, key=lambda party: (is_in_a_step(party.wait), len(party.ranks)))
    return odd.wait, "the ranks are in different collectives: some skipped one, or they make them in another order"


def find(recording: Recording) -> Iterator[RuleResult]:
    found = find_desync(recording)
    if found and not found.parting:
        wait, remark = _place_and_remark(found.parties)
        yield found.fault(wait.frame.location, remark)


RULE = Rule(
    id="deadlock",
    kind="hang",
    title="Every rank waits for another",
    explanation="""\
Every rank is motionless in a distributed call: either nothing can release any of them, or the job has stalled so. This
gives each one's call and line, where the collectives that they made do not tell why, as with `send` and `recv`, or
under `attach`. Under `check`, `wait()` on the handle of an async call counts as a call. `attach` cannot tell it from
any other native `wait()`.""",
    checks="deadlock",
    needs=required_evidence.PROOF,
    supersedes=("stalled", "time_limit_passed"),
    example="""\
deadlock at train.py:13
  every rank waits for another, so the job was ended
  ranks 0-1 in recv at train.py:13: dist.recv(torch.ones(1), 1 - rank)
  a send or a recv returns only once its peer makes the opposite call""",
    find=find,
)
