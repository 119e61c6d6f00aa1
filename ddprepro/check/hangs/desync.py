"""Find the point at which the ranks went out of sync. The rules for hangs then look for the reason.

That point is the first collective mismatch. If the recorded collectives show none, it is where the ranks' stacks are.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.grouping import group_by, outside_majority
from ddprepro.check.hangs.collective_matching import Mismatch, MismatchSide, collective_matches, compared_ranks
from ddprepro.check.hangs.collective_table import format_mismatch_table
from ddprepro.check.hangs.final_stall import find_final_stall, finished_ranks, independent_failure
from ddprepro.check.hangs.wait_graph import WaitGraph, find_blockers
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import UNKNOWN_FRAME
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import describe_rank_states, has_every_rank, is_in_training_step, is_point_to_point
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import Progress, StepLimitReached
from ddprepro.text import format_ranks

# These rules report only the symptom of a desync, so a rule that finds its cause supersedes them.
GENERIC_HANG_RULES = ("deadlock", "stalled", "time_limit_passed", "rank_left_early", "job_failed")
_EXIT_EXCEPTIONS = ("KeyboardInterrupt", "SystemExit")


@dataclass(frozen=True)
class RankSet:
    """Ranks that all do the same thing in a desync.

    If they called a collective at the mismatch, `state` describes that collective, and not where they ended up.
    """

    ranks: list[int]
    state: RankState
    side: MismatchSide | None = None  # None if the desync was found from stacks

    @property
    def name(self) -> str:
        return format_ranks(self.ranks)

    @property
    def what_it_calls(self) -> Hashable:
        collective = self.side and self.side.collective
        return (collective.site.key, collective.arguments) if collective else (self.state.call, self.state.frame)


@dataclass(frozen=True)
class Desync:
    """The point at which the ranks stopped calling the same collectives, and what each of them did there.

    Attributes:
        positions: Lines of evidence that say where each rank was at that point.
        mismatch: The first collective mismatch, or None if the desync was found from stacks.
        subject: Set if the job also has an unrelated failure, so that the finding does not supersede that failure.
        details: Lines of evidence that follow the rule's reason.
        unlocated_ranks: The ranks that are behind the others, if nothing shows where they are.
    """

    message: str
    rank_sets: list[RankSet]
    positions: list[str]
    mismatch: Mismatch | None = None
    subject: str | None = None
    details: list[str] = field(default_factory=list)
    unlocated_ranks: list[int] = field(default_factory=list)

    @property
    def states(self) -> list[RankState]:
        return [rank_set.state for rank_set in self.rank_sets]

    @cached_property
    def uneven_data(self) -> tuple[RankSet, RankSet] | None:
        """Return ranks that ran out of data and ranks that had more, if there are both."""
        exhausted = [rank_set for rank_set in self.rank_sets if rank_set.state.progress.exhausted]
        if not exhausted:
            return None
        shortest = min(exhausted, key=lambda rank_set: rank_set.state.progress.batches or 0)
        longer = [rank_set for rank_set in self.rank_sets if _has_more_data(rank_set.state, shortest.state)]
        return (shortest, longer[0]) if longer else None

    def unshared_rank_conditions(self, state: RankState) -> list[str]:
        """Return the rank-dependent conditions around this rank's call that some other rank is in neither branch of."""
        return [location for location in state.surroundings.rank_tests if location not in self._shared_conditions]

    def unshared_conditions(self, state: RankState) -> list[str]:
        """Return all the conditions around this rank's call that some other rank is in neither branch of."""
        return [location for location in state.surroundings.conditions if location not in self._shared_conditions]

    @cached_property
    def _shared_conditions(self) -> set[str]:
        """The conditions that every rank is in, and those under which a rank calls the collective in either branch."""
        flows = [state.surroundings for state in self.states]
        around_all = set.intersection(*({*flow.conditions, *flow.rank_tests} for flow in flows))
        return around_all.union(*(flow.two_sided for flow in flows))

    @cached_property
    def outlying_ranks(self) -> list[int]:
        """The ranks that call something else than most ranks do. The list is empty if there is no such majority.

        It is also empty for sends, receives and several process groups, where correct ranks call different things.
        """
        groups = {(each.side.history.log.name, *each.side.history.log.members) for each in self.rank_sets if each.side}
        if len(groups) > 1 or any(map(is_point_to_point, self.states)):
            return []
        return outside_majority((rank, each.what_it_calls) for each in self.rank_sets for rank in each.ranks)

    def to_result(
        self,
        location: str,
        reason: str,
        case: str | None = None,
        suspects: list[int] | None = None,
        fix: str | None = None,
    ) -> RuleResult:
        """Return a rule's result for a line and a reason. Without `suspects`, it blames the outlying ranks."""
        known_location = None if location == UNKNOWN_FRAME.location else location
        evidence, ranks = (
            [*self.positions, reason, *self.details],
            self.outlying_ranks if suspects is None else suspects,
        )
        result = RuleResult(self.message, known_location, evidence, case, self.subject, fix=fix, suspect_ranks=ranks)
        return replace(result, mismatch=self.mismatch)

    def ranks_in_state(self, state: RankState) -> list[int]:
        """Return all the ranks that are in the same call, from the same lines, as this one."""
        place = state.call, state.frame, state.stack
        alike = [each for each in self.rank_sets if (each.state.call, each.state.frame, each.state.stack) == place]
        return [rank for each in alike for rank in each.ranks]


def _has_more_data(state: RankState, exhausted: RankState) -> bool:
    """Return True if a rank is still training, and its DataLoader has given more batches than the exhausted rank's."""
    progress, limit = state.progress, exhausted.progress.batches or 0
    is_training = is_in_training_step(state) or (not progress.exhausted and (progress.batches or 0) > limit)
    return is_training and max(progress.batches or 0, progress.whole_pass or 0) > limit


def _to_rank_set(side: MismatchSide, ranks: list[int] | None = None, state: RankState | None = None) -> RankSet:
    """Describe one side of a mismatch, or some of its ranks, in the form that the rules also use for stacks."""
    counts, log = side.counters, side.history.log
    full_epoch_batches = counts.full_epoch_batches or None
    progress = Progress(counts.epoch_batches or None, bool(counts.exhausted), whole_pass=full_epoch_batches)
    state = state or RankState(log.rank, None, UNKNOWN_FRAME, 0.0, pid=log.pid, progress=progress)
    if side.collective:
        site = side.collective.site
        state = replace(state, call=side.collective.name, frame=site.frame, stack=site.stack)
        state = replace(state, surroundings=site.surroundings, progress=replace(progress, evaluating=site.evaluating))
    return RankSet(ranks or side.ranks, state, side)


def _stuck_states(recording: Recording) -> list[RankState]:
    """Return where the ranks were in the deadlock or the final stall. The list is empty if there was neither."""
    stall = find_final_stall(recording)
    return recording.deadlock or (stall.states if stall else [])


def _is_during_cleanup(mismatch: Mismatch, recording: Recording) -> bool:
    """Return True if a rank called the collective while it was failing or being stopped, as a `finally` block may."""
    failed = {process.rank for process in recording.processes if process.raised and not process.was_restarted}
    sides_by_exception = {side.collective.arguments.handling: side for side in mismatch.sides if side.collective}
    failing = [side for name, side in sides_by_exception.items() if name and failed.intersection(side.ranks)]
    is_exiting = any(name in _EXIT_EXCEPTIONS for name in sides_by_exception)
    return is_exiting or bool(failing and independent_failure(recording))


def _is_stuck_in_new_group(recording: Recording) -> bool:
    failure = first_failure(recording)
    frames = failure.raised.frames if failure and failure.raised else []
    return "new_group" in [state.call for state in _stuck_states(recording)] + [frame.function for frame in frames]


def _describe_ending(recording: Recording) -> str:
    return " ddprepro killed the job." if recording.deciding_node.ending == "deadlock" else ""


def _from_mismatch(recording: Recording, mismatch: Mismatch, behind: list[RankSet], notes: list[str]) -> Desync:
    """Build a desync from the ranks that called a collective at the mismatch, and those that are `behind` them."""
    rank_sets = [_to_rank_set(side) for side in mismatch.sides if side.collective] + behind
    callers = [replace(each.state, rank=rank) for each in rank_sets if each.state.call for rank in each.ranks]
    positions = describe_rank_states(sorted(callers, key=lambda state: state.rank))
    call_locations = {(state.rank, state.frame.location) for state in callers}
    moved_on = [state for state in _stuck_states(recording) if (state.rank, state.frame.location) not in call_locations]
    notes = notes + [f"Last seen: {line}" for line in describe_rank_states(moved_on)]
    message = f"Collective mismatch at {mismatch.name}.{_describe_ending(recording)}"
    subject = "collective mismatch" if independent_failure(recording) else None
    return Desync(message, rank_sets, positions, mismatch, subject, notes + format_mismatch_table(mismatch))


def _ranks_in_a_cycle(recording: Recording, mismatch: Mismatch, other_groups: list[Mismatch]) -> set[int]:
    """Return the ranks that wait for each other in several process groups, if this collective is one of those waits.

    Any other rank that waits in a different process group is itself only held up by a third rank.
    """
    if not other_groups:
        return set()
    if recording.dumps:
        cycles = [set(blocker.ranks) for blocker in find_blockers(recording).of_kind("cycle")]
    else:
        sides = [(str(index), side) for index, each in enumerate([mismatch, *other_groups]) for side in each.sides]
        edges = ((rank, node) if side.collective else (node, rank) for node, side in sides for rank in side.ranks)
        cycles = [ranks for ranks, _ in WaitGraph(edges).closed_groups()]
    callers = {rank for side in mismatch.sides if side.collective for rank in side.ranks}
    return next((ranks for ranks in cycles if len(ranks) > 1 and ranks & callers), set())


def _dumps_show_a_skip(recording: Recording, mismatch: Mismatch, behind: MismatchSide) -> bool:
    """Return True if the call depends on the rank, and the ranks that are behind have never made it.

    Without that evidence, they may just as well have stopped before the call.
    """
    idle = {rank for blocker in find_blockers(recording).of_kind("not_issued") for rank in blocker.ranks}
    if not (idle.issuperset(behind.ranks) and behind.history.numbers):
        return False
    sites = [side.collective.site for side in mismatch.sides if side.collective]
    return any(site.surroundings.rank_tests and not behind.history.has_called_from(site) for site in sites)


def _from_missing_collective(recording: Recording, mismatch: Mismatch, other_groups: list[Mismatch]) -> Desync | None:
    """Return a desync only if the ranks that are behind cannot catch up, because they finished or wait elsewhere."""
    stuck = {state.rank: state for state in _stuck_states(recording)}
    cycle = _ranks_in_a_cycle(recording, mismatch, other_groups)
    elsewhere = {rank: side for other in other_groups for side in other.sides if side.collective for rank in side.ranks}
    elsewhere = {rank: side for rank, side in elsewhere.items() if rank in cycle}
    finished = finished_ranks(recording) | {rank for rank in stuck if stuck[rank].inside == "destroy_process_group"}
    behind, notes, unlocated = [], [], []
    for side in (side for side in mismatch.sides if not side.collective):
        if done := [rank for rank in side.ranks if rank in finished]:
            behind.append(_to_rank_set(side, done))
            notes.append(f"{format_ranks(done).capitalize()} finished without calling this collective.")
        elif other := next((elsewhere[rank] for rank in side.ranks if rank in elsewhere), None):
            behind.append(_to_rank_set(other, [rank for rank in side.ranks if rank in other.ranks]))
            notes.append(f"{behind[-1].name.capitalize()} called a collective in a different process group.")
        elif mismatch.is_in_new_group_calls and (state := stuck.get(side.ranks[0])):
            behind.append(_to_rank_set(side, state=state))
        elif not stuck and _dumps_show_a_skip(recording, mismatch, side):  # Dumps do not show where a rank is.
            behind.append(_to_rank_set(side))
            unlocated += side.ranks
    return replace(_from_mismatch(recording, mismatch, behind, notes), unlocated_ranks=unlocated) if behind else None


def _has_blocked_callers(recording: Recording, mismatch: Mismatch) -> bool:
    """Return True if the ranks that called the collective hung or failed, and not because a peer failed or stopped."""
    if recording.is_attached and not _stuck_states(recording):
        return any(side.collective and side.collective.is_unfinished for side in mismatch.sides)
    if recording.events_of(StepLimitReached) or probe_error(recording) or independent_failure(recording):
        return False
    return bool(_stuck_states(recording) or first_failure(recording))


def _possible_causes(recording: Recording, mismatches: list[Mismatch | None]) -> list[Mismatch]:
    """Return the mismatches that may have caused a hang, with the earliest in training first."""
    causes = [mismatch for mismatch in mismatches if mismatch and not _is_during_cleanup(mismatch, recording)]
    return sorted(causes, key=lambda mismatch: min(side.counters.backwards for side in mismatch.sides))


def _from_collectives(recording: Recording) -> Desync | None:
    """Find a desync in the recorded collectives.

    A job can survive a mismatch in its `new_group` calls. So that comes last, unless a rank is stuck in `new_group`.
    """
    conflicts = _possible_causes(recording, [match.conflict for match in collective_matches(recording)])
    missing = _possible_causes(recording, [match.missing for match in collective_matches(recording)])
    for in_new_group_calls in (True, False) if _is_stuck_in_new_group(recording) else (False,):
        for mismatch in conflicts:
            if mismatch.is_in_new_group_calls == in_new_group_calls:
                return _from_mismatch(recording, mismatch, [], [])
        for mismatch in missing:
            if mismatch.is_in_new_group_calls == in_new_group_calls and _has_blocked_callers(recording, mismatch):
                other_groups = [other for other in missing if other is not mismatch and not other.is_in_new_group_calls]
                if desync := _from_missing_collective(recording, mismatch, other_groups):
                    return desync
    stall = find_final_stall(recording)
    if conflicts and (recording.deadlock or (stall and stall.is_long and not stall.stragglers)):
        return _from_mismatch(recording, conflicts[0], [], [])
    return None


def _from_stacks(recording: Recording) -> Desync | None:
    """Find a desync in a deadlock, or in a long stall in which every rank is in a distributed call."""
    states = _stuck_states(recording)
    ending = _describe_ending(recording)
    if not recording.deadlock:
        stall = find_final_stall(recording)
        if not (stall and stall.is_long and has_every_rank(states) and all(state.call for state in states)):
            return None
        # Collectives that match would show that these ranks are only slow. But sends and receives are not compared.
        is_same_call = len({(state.call, state.frame) for state in states}) == 1
        if not any(map(is_point_to_point, states)) and (is_same_call or compared_ranks(recording)):
            return None
        ending = " No rank makes progress." if stall.seconds else ""
    groups = group_by(states, lambda rank: (rank.call, *rank.stack, rank.frame, repr(replace(rank.progress, moves=0))))
    rank_sets = [RankSet([state.rank for state in alike], alike[0]) for alike in groups]
    return Desync(f"Every rank is waiting for another rank.{ending}", rank_sets, describe_rank_states(states))


@cached_per_recording
def find_desync(recording: Recording) -> Desync | None:
    """Return the point at which the ranks went out of sync, or None if the recording shows none."""
    return _from_collectives(recording) or _from_stacks(recording)
