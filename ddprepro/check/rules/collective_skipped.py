import re
from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import Mismatch, RanksAtCall, collective_matches, makes_later
from ddprepro.check.hangs.collective_table import side_by_side
from ddprepro.check.hangs.desync import (
    GENERIC_HANG_RULES,
    Desync,
    WaitingRanks,
    find_desync,
    is_in_a_step,
    is_point_to_point,
)
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording


def _makes_only_its_own(side: RanksAtCall) -> bool:
    members = re.findall(r"\d+", side.call.arguments.shape) if side.call else []
    return set(side.ranks) <= set(map(int, members))


def _about_groups(parting: Mismatch) -> tuple[str, str, str | None]:
    """The location, the reason and the case."""
    side = parting.surplus or next(side for side in parting.sides if side.call)
    assert side.call
    why = f"only {side.name} asked for the group {side.call.arguments.shape} here; new_group needs every rank"
    return side.call.site.frame.location, why, "new_group_members_only" if _makes_only_its_own(side) else None


def _in_evaluation(found: Desync) -> RuleResult | None:
    evaluating = [wait for wait in found.waits if wait.call == "DDP.forward" and wait.progress.evaluating]
    if not 0 < len(evaluating) < len(found.waits):
        return None
    why = "a forward in eval mode still broadcasts the buffers, and needs every rank"
    # Otherwise every rank may be validating, on shards of different lengths.
    is_alone = found.own_rank_tests(evaluating[0]) or not all(wait.progress.evaluating for wait in found.waits)
    return found.fault(evaluating[0].frame.location, why, "rank0_validation" if is_alone else None)


def _under_a_rank_test(found: Desync) -> RuleResult | None:
    guarded = {tests[0]: wait for wait in found.waits if wait.call and (tests := found.own_rank_tests(wait))}
    if len(guarded) != 1:  # two may be a pair that was meant to meet
        return None
    ((test, wait),) = guarded.items()
    why = f"the {wait.call} is under the test of the rank at {test}, and needs every rank"
    return found.fault(wait.frame.location, why, "rank0_only_collective")


def _is_repeated(party: WaitingRanks, others: list[WaitingRanks]) -> bool:
    """It goes round a loop again, which the others have been in and have left."""
    loops, call = party.wait.surroundings.loops, party.side and party.side.call
    if not (loops and call) or any(loops[-1] in other.wait.surroundings.loops for other in others):
        return False
    before = [other.side.history.calls(call.number - 16, call.number - 1) for other in others if other.side]
    return all(any(one.site.place == call.site.place for one in calls) for calls in before)


def _why_alone(party: WaitingRanks, found: Desync, parting: Mismatch) -> str | None:
    """Why this party's call, which is none of DDP's own, is one that the others do not make."""
    wait, side = party.wait, party.side
    others = [other for other in found.parties if other.wait.stack != wait.stack]
    if not (side and side.call and others) or (is_in_a_step(wait) and side is not parting.surplus):
        return None
    if any(other.side and makes_later(other.side.history, side.call) for other in others):
        return None
    conditions = found.own_conditions(wait)
    if conditions and not any(found.own_conditions(other.wait) for other in others if not is_in_a_step(other.wait)):
        if handled := side.call.arguments.handling:
            return f"{party.verb('make')} this call after catching {handled}, and the others do not make it"
        return f"the {wait.call} is under the condition at {conditions[-1]}, which held on {party.name} only"
    if side is parting.surplus:
        return f"the others never make the {wait.call} of {party.name}, whose later calls are theirs"
    if _is_repeated(party, others):
        return f"the loop at {wait.surroundings.loops[-1]} makes more rounds on {party.name} than on the others"
    if not any(other.wait.call for other in others):
        return f"only {party.name} made this call"
    return None


def _explain(found: Desync) -> RuleResult | None:
    if found.parting and found.parting.is_of_new_groups:
        return found.fault(*_about_groups(found.parting))
    if any(map(is_point_to_point, found.waits)) or found.short_of_data:
        return None
    if fault := _in_evaluation(found) or _under_a_rank_test(found):
        return fault
    if found.unseen:
        doubt = f"{found.unseen} had not made this call: it was skipped there, or not yet reached"
        return found.fault(found.parties[0].wait.frame.location, doubt)
    for party in found.parties[:8]:
        if found.parting and (why := _why_alone(party, found, found.parting)):
            return found.fault(party.wait.frame.location, why)
    return None


def _without_harm(recording: Recording) -> Iterator[RuleResult]:
    """In a job that finished."""
    for parting in filter(None, (lineup.clash or lineup.shortfall for lineup in collective_matches(recording))):
        if parting.is_of_new_groups:
            location, why, case = _about_groups(parting)
            message = f"the ranks part at {parting.name}, which did not stop the job this time"
            yield RuleResult(message, location, [why, *side_by_side(parting)], case, is_advice=True)


def find(recording: Recording) -> Iterator[RuleResult]:
    if found := find_desync(recording):
        yield from filter(None, [_explain(found)])
    elif all(node.ending == "exit" and node.returncode == 0 for node in recording.nodes):
        yield from _without_harm(recording)


RULE = Rule(
    id="collective_skipped",
    kind="hang",
    title="Some ranks make a collective call that the others never make",
    explanation="""\
Where the ranks part, some make a call that the others pass by: it is under a condition or in an exception's handler
that the others are outside, in a loop that they have left, or their later calls show that they never make it. The call
may be hidden, as in a forward through DDP in eval mode, which broadcasts the buffers.

`new_group` counts as a call, which every rank must make, members or not. If the job finishes in spite of a difference
there, that is advice.""",
    fix="Make the call as often on every rank, or evaluate through `model.module`, which makes none.",
    checks="collective calls",
    needs=required_evidence.CALLS,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ", "loop_left_early"),
    cases=("rank0_only_collective", "rank0_validation", "new_group_members_only"),
    example="""\
collective_skipped at train.py:16
  the ranks part at call 5, and the job was ended
  rank 0 in barrier at train.py:16: dist.barrier()
  rank 1 in DDP.forward at train.py:11: model(inputs).pow(2).mean().backward()
  the barrier is under the test of the rank at train.py:15, and needs every rank
  | call  rank 0                         rank 1
  ...
  |    4  all_reduce float32[5] line 11  all_reduce float32[5] line 11
  |  > 5  barrier line 16 (unfinished)   broadcast int32[3] root=0 line 11 (unfinished)
  Case: rank0_only_collective
  Fix: Compute on every rank, and guard only the output. ...""",
    find=find,
)
