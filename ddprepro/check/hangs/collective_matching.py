"""Lining up the ranks' calls in each group by their numbers, to find where they part. It is linear in the ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ddprepro.evidence.collectives import Collective, CollectiveHistory, CollectiveLog, CollectiveTable, packed
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.collective_ring_buffer import StepCounters
from ddprepro.probe.protocol import NEW_GROUP
from ddprepro.text import name_ranks

T = TypeVar("T")
LOOK_AHEAD = 4  # calls, in which a rank may catch up with another
_LOOK_BACK = 3
_MAX_ODDITIES = 50  # kinds of difference that are looked into, in one group


@dataclass(frozen=True)
class RanksAtCall:
    """Ranks that do the same at a parting. All but `ranks` is of the first of them."""

    ranks: list[int]
    history: CollectiveHistory
    call: Collective | None  # None if they never made one of this number
    tally: StepCounters

    @property
    def name(self) -> str:
        return name_ranks(self.ranks)


@dataclass(frozen=True)
class Mismatch:
    number: int
    sides: list[RanksAtCall]  # the fewest ranks first
    surplus: RanksAtCall | None = None  # its later calls show that it made one more here

    @property
    def log(self) -> CollectiveLog:
        return self.sides[0].history.log

    @property
    def is_of_new_groups(self) -> bool:
        return self.log.name == NEW_GROUP

    @property
    def name(self) -> str:
        """As in 'the ranks part at ...'."""
        if self.is_of_new_groups:
            return f"call {self.number} of new_group"
        if self.log.members:
            return f"call {self.number} of the group of {name_ranks(self.log.members)}"
        return f"call {self.number}" + (" of a second group of every rank" if self.log.name != "1" else "")

    @property
    def shown(self) -> range:
        return range(max(1, self.number - _LOOK_BACK), self.number + 1)


@dataclass(frozen=True)
class CollectiveMatch:
    """One group's."""

    clash: Mismatch | None = None  # calls that cannot meet, or the surplus call that led to them
    shortfall: Mismatch | None = None  # some ranks' calls stop short of the others'
    oddities: list[Mismatch] = field(default_factory=list)  # calls before those that met, and yet differ
    forgotten: Mismatch | None = None  # calls differed that are no longer kept; this is the first to be kept since


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def parting_at(number: int, histories: list[CollectiveHistory]) -> Mismatch:
    """Without the ranks whose call of this number is no longer kept."""
    sides = []
    for history in histories:
        call = history.call(number)
        if call or history.count < number:
            sides.append(RanksAtCall([history.rank], history, call, call.tally if call else history.last_tally))

    def doing(side: RanksAtCall) -> Hashable:
        tally = side.tally
        misses = tally.dropped_batches, tally.dropped_forwards, tally.cut_off, tally.unsynchronised, tally.raised
        return side.call and (side.call.site.place, side.call.arguments), misses

    folded = [RanksAtCall([side.ranks[0] for side in same], *_rest(same[0])) for same in grouped(sides, doing)]
    return Mismatch(number, sorted(folded, key=lambda side: (len(side.ranks), side.ranks)))


def _rest(side: RanksAtCall) -> tuple[CollectiveHistory, Collective | None, StepCounters]:
    return side.history, side.call, side.tally


def _differing(histories: list[CollectiveHistory]) -> tuple[int | None, dict[Hashable, int]]:
    """The first call whose signatures differ; and the first of each other way in which two ranks' calls differ."""
    first: dict[int, tuple[object, ...]] = {}
    clash, ways = None, dict[Hashable, int]()
    for history in histories:
        table, described = history.table, {}
        for site, index in set(zip(history.sites, history.arguments, strict=True)):
            one = table.arguments[index]
            described[site, index] = one.signature, table.sites[site].place, one.dtype, one.shape, one.reduce, one.key
        for number, pair in zip(history.numbers, zip(history.sites, history.arguments, strict=True), strict=True):
            ours = described[pair]
            theirs = first.setdefault(number, ours)
            if ours[0] != theirs[0]:
                clash = min(clash or number, number)
            elif ours != theirs:
                ways[theirs, ours] = min(ways.get((theirs, ours), number), number)
    return clash, ways


def makes_later(history: CollectiveHistory, call: Collective, within: int = LOOK_AHEAD) -> bool:
    """Whether a rank comes to another's call, soon after the other did."""
    return any(later.identity == call.identity for later in history.calls(call.number + 1, call.number + within))


def _is_surplus(ours: CollectiveHistory, theirs: CollectiveHistory, number: int, stop: int) -> bool:
    """Sound ranks also meet from different lines. But then neither goes on to the other's."""
    mine, other = ours.call(number), theirs.call(number)
    if not (mine and other) or mine.identity == other.identity:
        return False
    if not makes_later(ours, other) or makes_later(theirs, mine):
        return False
    places = {theirs.table.sites[site].place for site in set(theirs.sites)}
    if mine.site.place not in places:
        return True
    since = zip(ours.calls(number, stop - 1), theirs.calls(number, stop - 1), strict=False)
    return all(one.identity != another.identity for one, another in since)


def _traced_back(parting: Mismatch, histories: list[CollectiveHistory], earlier: list[int]) -> Mismatch:
    """A surplus call may meet another of its size, and the ranks then stick some way further on."""
    odd, usual = parting.sides[0].history, parting.sides[-1].history
    for number in [*earlier, parting.number]:
        for ours, theirs in (odd, usual), (usual, odd):
            if _is_surplus(ours, theirs, number, parting.number):
                sides = parting_at(number, histories).sides
                return Mismatch(number, sides, next(side for side in sides if ours.rank in side.ranks))
    return parting


def _forgotten(histories: list[CollectiveHistory], before: int) -> Mismatch | None:
    first: dict[int, int] = {}
    numbers = set()
    for history in histories:
        pairs = zip(history.numbers, history.digests, strict=True)
        numbers.add(next((number for number, digest in pairs if first.setdefault(number, digest) != digest), before))
    return parting_at(min(numbers), histories) if min(numbers) < before else None


def match_collectives(histories: list[CollectiveHistory]) -> CollectiveMatch:
    counts = [history.count for history in histories]
    clash, ways = _differing(histories)
    stop = clash or min(counts) + 1
    earlier = sorted({number for number in ways.values() if number < stop})[:_MAX_ODDITIES]
    end = None
    if clash or min(counts) < max(counts):
        end = _traced_back(parting_at(stop, histories), histories, earlier)
        stop = end.number
    is_short = bool(end and not clash and not end.surplus)
    return CollectiveMatch(
        clash=None if is_short else end,
        shortfall=end if is_short else None,
        oddities=[parting_at(number, histories) for number in earlier if number < stop],
        forgotten=_forgotten(histories, stop),
    )


def _with_the_silent(
    logs: list[tuple[CollectiveLog, CollectiveTable]], job: dict[int, CollectiveLog]
) -> Iterator[CollectiveHistory]:
    """A member that has made no call in a group has no log of it."""
    first, by_rank = logs[0][0], {log.rank: (log, table) for log, table in logs}
    for rank in sorted(first.members or job):
        if rank in by_rank:
            yield CollectiveHistory(*by_rank[rank])
        elif rank in job:
            own = job[rank]
            log = CollectiveLog(
                own.pid, own.job, rank, own.world_size, first.name, first.members, packed([]), 0, own.tally
            )
            yield CollectiveHistory(log, CollectiveTable())


def _jobs(recording: Recording) -> list[list[tuple[CollectiveLog, CollectiveTable]]]:
    logs = [(log, node.calls) for node in recording.nodes for log in node.calls.logs]
    jobs = grouped(logs, lambda pair: (pair[0].job, pair[0].world_size))
    # Two processes with one rank are of two jobs that nothing tells apart.
    return [job for job in jobs if len({(log.rank, log.pid) for log, _ in job}) == len({log.rank for log, _ in job})]


@cached_per_recording
def compared_ranks(recording: Recording) -> set[int]:
    by_job = [{log.rank for log, _ in job} for job in _jobs(recording)]
    return set().union(*(ranks for ranks in by_job if len(ranks) > 1))


@cached_per_recording
def collective_matches(recording: Recording) -> list[CollectiveMatch]:
    found = []
    for job in _jobs(recording):
        ranks = {log.rank: log for log, _ in job}
        for logs in grouped(job, lambda pair: (pair[0].name, *pair[0].members)):
            histories = list(_with_the_silent(logs, ranks))
            if len(histories) > 1:
                found.append(match_collectives(histories))
    return found
