"""Ranks that cannot meet: from the first call at which they part, or failing that from where they stick."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.hangs.collective_matching import Mismatch, RanksAtCall, collective_matches, compared_ranks
from ddprepro.check.hangs.collective_table import side_by_side
from ddprepro.check.hangs.final_stall import find_final_stall, finished_ranks, own_failure
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import NOWHERE
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import describe_rank_states, has_every_rank
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.collective_ring_buffer import StepCounters
from ddprepro.probe.protocol import Progress, StepLimitReached
from ddprepro.text import name_ranks

# The rules that see only what a standoff leads to.
GENERIC_HANG_RULES = ("deadlock", "stalled", "time_limit_passed", "rank_left_early", "job_failed")
_ON_THE_WAY_OUT = ("KeyboardInterrupt", "SystemExit")


@dataclass(frozen=True)
class WaitingRanks:
    """Ranks that do the same. Its `wait` is their call at the parting, if they made one."""

    ranks: list[int]
    wait: RankState
    side: RanksAtCall | None = None

    @property
    def name(self) -> str:
        return name_ranks(self.ranks)

    @property
    def tally(self) -> StepCounters:
        return self.side.tally if self.side else StepCounters()

    def verb(self, word: str) -> str:
        """The party as the subject of a regular verb."""
        return f"{self.name} {word}{'s' * (len(self.ranks) == 1)}"


@dataclass(frozen=True)
class Desync:
    message: str
    parties: list[WaitingRanks]
    places: list[str]  # evidence: where the ranks part, and where they stick
    parting: Mismatch | None = None
    subject: str | None = None  # given if the job has a failure of its own, which must not be superseded
    more: list[str] = field(default_factory=list)
    unseen: str = ""  # the ranks that are behind, if nothing shows where they are

    @property
    def waits(self) -> list[RankState]:
        return [party.wait for party in self.parties]

    @cached_property
    def short_of_data(self) -> tuple[WaitingRanks, WaitingRanks] | None:
        """One that ran out of it, and one that had more."""
        spent = [party for party in self.parties if party.wait.progress.exhausted]
        leaver = min(spent, key=lambda party: party.wait.progress.batches or 0, default=None)
        stayers = (party for party in self.parties if leaver and _had_less_data(leaver.wait, party.wait))
        return next(((leaver, stayer) for stayer in stayers if leaver), None)

    def own_rank_tests(self, wait: RankState) -> list[str]:
        """Those that some other rank is in neither branch of."""
        return [test for test in wait.surroundings.rank_tests if test not in self._shared_conditions]

    def own_conditions(self, wait: RankState) -> list[str]:
        return [test for test in wait.surroundings.conditions if test not in self._shared_conditions]

    @cached_property
    def _shared_conditions(self) -> set[str]:
        return set.intersection(
            *({*wait.surroundings.conditions, *wait.surroundings.rank_tests} for wait in self.waits)
        )

    def fault(self, location: str, why: str, case: str | None = None) -> RuleResult:
        known = None if location == NOWHERE.location else location
        return RuleResult(self.message, known, [*self.places, why, *self.more], case, self.subject)


def is_in_a_step(wait: RankState) -> bool:
    return wait.call in ("backward", "DDP.forward", "FSDP.forward")


def is_point_to_point(wait: RankState) -> bool:
    return wait.call in ("send", "recv", "send_object_list", "recv_object_list")


def _had_less_data(leaver: RankState, stayer: RankState) -> bool:
    """By their DataLoaders' own counts."""
    ours, theirs = leaver.progress, stayer.progress
    most_seen = max(theirs.batches or 0, theirs.whole_pass or 0)
    is_training = is_in_a_step(stayer) or (not theirs.exhausted and (theirs.batches or 0) > (ours.batches or 0))
    return ours.exhausted and is_training and most_seen > (ours.batches or 0)


def has_passed(ours: RankState, theirs: RankState) -> bool:
    """Whether one place comes after another in the source of the function that leads to both."""
    for here, there in zip(ours.stack, theirs.stack, strict=False):
        if here.line != there.line or here.function != there.function:
            return here.function == there.function and here.line > there.line
    return False


def _party(side: RanksAtCall, ranks: list[int] | None = None, stuck: RankState | None = None) -> WaitingRanks:
    tally, log = side.tally, side.history.log
    progress = Progress(tally.pass_batches or None, bool(tally.exhausted), whole_pass=tally.whole_pass or None)
    wait = stuck or RankState(log.rank, None, NOWHERE, 0.0, pid=log.pid, progress=progress)
    if side.call:
        site = side.call.site
        wait = replace(wait, call=side.call.name, frame=site.frame, stack=site.stack, surroundings=site.surroundings)
        wait = replace(wait, progress=replace(progress, evaluating=site.evaluating))
    return WaitingRanks(ranks or side.ranks, wait, side)


def _stuck(recording: Recording) -> list[RankState]:
    found = find_final_stall(recording)
    return recording.deadlock or (found.waits if found else [])


def _is_an_after_effect(parting: Mismatch, recording: Recording) -> bool:
    """A rank that is failing or being stopped may still call a barrier on its way out."""
    failed = {process.rank for process in recording.processes if process.raised and not process.replaced}
    handling = {side.call.arguments.handling: side for side in parting.sides if side.call}
    return any(
        name and (name in _ON_THE_WAY_OUT or (own_failure(recording) and failed.intersection(side.ranks)))
        for name, side in handling.items()
    )


def _sticks_in_new_group(recording: Recording) -> bool:
    failure = first_failure(recording)
    frames = failure.raised.frames if failure and failure.raised else []
    return any(wait.call == "new_group" for wait in _stuck(recording)) or any(f.function == "new_group" for f in frames)


def _describe(recording: Recording, parting: Mismatch, parties: list[WaitingRanks], more: list[str]) -> Desync:
    at_the_parting = [replace(party.wait, rank=rank) for party in parties if party.wait.call for rank in party.ranks]
    places = describe_rank_states(sorted(at_the_parting, key=lambda wait: wait.rank))
    where_they_part = {(wait.rank, wait.frame.location) for wait in at_the_parting}
    moved_on = [wait for wait in _stuck(recording) if (wait.rank, wait.frame.location) not in where_they_part]
    more = more + [f"in the end, {line}" for line in describe_rank_states(moved_on)]
    ended = ", and the job was ended" if recording.deciding_node.ending == "deadlock" else ""
    message = f"the ranks part at {parting.name}{ended}"
    subject = "the calls" if own_failure(recording) else None
    return Desync(message, parties, places, parting, subject, [*more, *side_by_side(parting)])


def _from_a_clash(recording: Recording, parting: Mismatch) -> Desync:
    return _describe(recording, parting, [_party(side) for side in parting.sides if side.call], [])


def _from_a_shortfall(recording: Recording, parting: Mismatch, others: list[Mismatch]) -> Desync | None:
    """Only if the ranks that are behind will never catch up: each has finished, or waits in another call."""
    stuck = {wait.rank: wait for wait in _stuck(recording)}
    elsewhere = {rank: side for other in others for side in other.sides if side.call for rank in side.ranks}
    finished = finished_ranks(recording) | {r for r, wait in stuck.items() if wait.inside == "destroy_process_group"}
    ahead = [_party(side) for side in parting.sides if side.call]
    parties, more, unseen = [], [], []
    for side in (side for side in parting.sides if not side.call):
        if done := [rank for rank in side.ranks if rank in finished]:
            parties.append(_party(side, done))
            more.append(f"{name_ranks(done)} finished without this call")
        elif other := next((elsewhere[rank] for rank in side.ranks if rank in elsewhere), None):
            parties.append(_party(other, [rank for rank in side.ranks if rank in other.ranks]))
            more.append(f"the call of {parties[-1].name} is in another group")
        elif parting.is_of_new_groups and (wait := stuck.get(side.ranks[0])):
            parties.append(_party(side, stuck=wait))
        elif recording.is_attached and not stuck:  # dumps, which do not show where a rank is
            parties.append(_party(side))
            unseen += side.ranks
    if not parties:
        return None
    return replace(_describe(recording, parting, ahead + parties, more), unseen=name_ranks(unseen) if unseen else "")


def _is_held_up(recording: Recording, parting: Mismatch) -> bool:
    """Whether the ranks that are ahead came to harm, and not because a peer had failed or was stopped."""
    if recording.is_attached and not _stuck(recording):
        return any(side.call and side.call.is_unfinished for side in parting.sides)
    if recording.of(StepLimitReached) or probe_error(recording) or own_failure(recording):
        return False
    return bool(_stuck(recording) or first_failure(recording))


def _earliest_first(recording: Recording, partings: list[Mismatch | None]) -> list[Mismatch]:
    causes = [parting for parting in partings if parting and not _is_an_after_effect(parting, recording)]
    return sorted(causes, key=lambda parting: min(side.tally.backwards for side in parting.sides))


def _from_calls(recording: Recording) -> Desync | None:
    found = collective_matches(recording)
    clashes = _earliest_first(recording, [lineup.clash for lineup in found])
    shortfalls = _earliest_first(recording, [lineup.shortfall for lineup in found])
    # Ranks that disagree about their groups may get away with it, so that comes last unless they stick there.
    for about_groups in (True, False) if _sticks_in_new_group(recording) else (False,):
        for clash in clashes:
            if clash.is_of_new_groups == about_groups:
                return _from_a_clash(recording, clash)
        for parting in shortfalls:
            if parting.is_of_new_groups == about_groups and _is_held_up(recording, parting):
                others = [other for other in shortfalls if other is not parting and not other.is_of_new_groups]
                if standoff := _from_a_shortfall(recording, parting, others):
                    return standoff
    found_halt = find_final_stall(recording)
    if recording.deadlock or (found_halt and found_halt.is_long and not found_halt.holders):
        return next((_from_a_clash(recording, clash) for clash in clashes), None)
    return None


def _from_stacks(recording: Recording) -> Desync | None:
    waits, found = recording.deadlock, find_final_stall(recording)
    ended = ", so the job was ended" if recording.deciding_node.ending == "deadlock" else ""
    message = f"every rank waits for another{ended}"
    if not waits and found and found.is_long and has_every_rank(found.waits) and all(wait.call for wait in found.waits):
        # Calls that agree would show that these ranks are only slow, but sends and receives are not compared.
        is_open = any(map(is_point_to_point, found.waits)) or not compared_ranks(recording)
        is_one_call = len({(wait.call, wait.frame) for wait in found.waits}) == 1
        if is_open and not (is_one_call and not is_point_to_point(found.waits[0])):
            waits = found.waits
            message = "every rank waits for another" + ", and none makes progress" * bool(found.seconds)
    if not waits:
        return None
    alike: dict[object, list[RankState]] = {}
    for wait in waits:
        alike.setdefault((wait.call, *wait.stack, wait.frame, repr(replace(wait.progress, moves=0))), []).append(wait)
    parties = [WaitingRanks([wait.rank for wait in same], same[0]) for same in alike.values()]
    return Desync(message, parties, describe_rank_states(waits))


@cached_per_recording
def find_desync(recording: Recording) -> Desync | None:
    return _from_calls(recording) or _from_stacks(recording)
