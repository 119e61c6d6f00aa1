"""Compare the ranks' collectives in each process group, number by number, to find the first mismatch.

The time that this takes is linear in the number of ranks.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from ddprepro.check.grouping import group_by
from ddprepro.evidence.collectives import Collective, CollectiveHistory, CollectiveLog, CollectiveTable, pack_rows
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.collective_ring_buffer import StepCounters
from ddprepro.probe.protocol import NEW_GROUP
from ddprepro.text import format_ranks

_LogAndTable = tuple[CollectiveLog, CollectiveTable]
_MAX_COLLECTIVES_AHEAD = 4  # how far ahead ddprepro looks to see whether a rank catches up with another
_MAX_SILENT_MISMATCHES = 50  # in one process group
# The fields of StepCounters that may show a skipped gradient reduction, with the most specific first.
SKIP_COUNTERS = ("raised", "without_allreduce", "under_no_sync", "dropped_forwards", "dropped_batches")


@dataclass(frozen=True)
class MismatchSide:
    """A set of ranks that all do the same thing at a mismatch. The other fields describe the first of these ranks."""

    ranks: list[int]
    history: CollectiveHistory
    collective: Collective | None  # None if these ranks never called a collective with this number
    counters: StepCounters

    @property
    def name(self) -> str:
        return format_ranks(self.ranks)

    def following(self, number: int, count: int = _MAX_COLLECTIVES_AHEAD) -> list[Collective]:
        """Return the next few collectives that these ranks call after the one with this number."""
        return self.history.between(number + 1, number + count)

    def calls_later(self, collective: Collective, within: int = _MAX_COLLECTIVES_AHEAD) -> bool:
        """Return True if these ranks call another rank's collective soon after that rank did."""
        return any(later.identity == collective.identity for later in self.following(collective.number, within))


@dataclass(frozen=True)
class Mismatch:
    """A collective number at which the ranks of one process group do different things."""

    number: int
    sides: list[MismatchSide]  # the side with the fewest ranks comes first
    histories: list[CollectiveHistory]  # of every rank in the process group
    extra_side: MismatchSide | None = None  # the side whose later collectives show that this one is an extra one

    @property
    def is_in_new_group_calls(self) -> bool:
        """Return True if the ranks differ in their calls to `new_group`, which have a log of their own."""
        return self.sides[0].history.log.name == NEW_GROUP

    @property
    def name(self) -> str:
        """Return the words that locate the mismatch in a message, such as "collective 16"."""
        log = self.sides[0].history.log
        if self.is_in_new_group_calls:
            return f"new_group call {self.number}"
        if log.members:
            return f"collective {self.number} in the process group of {format_ranks(log.members)}"
        if log.name != "1":
            return f"collective {self.number} in a non-default process group of all ranks"
        return f"collective {self.number}"


@dataclass(frozen=True)
class CollectiveMatch:
    """The result of comparing the ranks' collectives in one process group.

    Attributes:
        conflict: The first collectives that are incompatible, or the extra collective that led to them.
        missing: The first collective that some ranks called and others did not. It is None if there is a conflict.
        silent: Earlier collectives that are compatible, and so raise no error, but still differ between the ranks.
        after_evicted: The first collective in the logs that follows a mismatch which the logs no longer hold.
    """

    conflict: Mismatch | None = None
    missing: Mismatch | None = None
    silent: list[Mismatch] = field(default_factory=list)
    after_evicted: Mismatch | None = None


def _grouping_key(side: MismatchSide) -> Hashable:
    """Return a key that is equal for ranks that call the same collective and have skipped the same amount of work."""
    skips = tuple(getattr(side.counters, name) for name in SKIP_COUNTERS)
    call = side.collective
    return call and (call.site.key, call.arguments, call.dict_keys), skips


def mismatch_at(number: int, histories: list[CollectiveHistory]) -> Mismatch:
    """Group the ranks by what they do at this collective. A rank whose log no longer holds it is left out."""
    per_rank = []
    for history in histories:
        if collective := history.get(number):
            per_rank.append(MismatchSide([history.rank], history, collective, collective.counters))
        elif history.count < number:
            per_rank.append(MismatchSide([history.rank], history, None, history.last_counters))
    sides = [replace(alike[0], ranks=[side.ranks[0] for side in alike]) for alike in group_by(per_rank, _grouping_key)]
    return Mismatch(number, sorted(sides, key=lambda side: (len(side.ranks), side.ranks)), histories)


def _find_differences(histories: list[CollectiveHistory]) -> tuple[int | None, set[int]]:
    """Return the number of the first incompatible collective, and the first number of each other difference."""
    reference: dict[int, tuple[object, ...]] = {}  # by collective number, from the first rank that has it
    first_numbers: dict[Hashable, int] = {}
    conflict = None
    for history in histories:
        descriptions = {}
        for site, index in set(zip(history.sites, history.arguments, strict=True)):
            args, site_key = history.table.arguments[index], history.table.sites[site].key
            keys = args.key, history.table.dict_of(args)
            descriptions[site, index] = args.signature, site_key, args.dtype, args.shape, args.reduce, keys
        for number, site, index in zip(history.numbers, history.sites, history.arguments, strict=True):
            actual = descriptions[site, index]
            expected = reference.setdefault(number, actual)
            if actual[0] != expected[0]:
                conflict = min(conflict or number, number)
            elif actual != expected:
                first_numbers[expected, actual] = min(first_numbers.get((expected, actual), number), number)
    return conflict, set(first_numbers.values())


def _is_extra(side: MismatchSide, peer: MismatchSide, number: int, stop: int) -> bool:
    """Return True if this side's collective `number` is an extra one, which the peer does not call.

    Correct code may also call one collective from two different lines. But then neither rank goes on to the line of
    the other.
    """
    ours, theirs = side.history.get(number), peer.history.get(number)
    if not (ours and theirs) or ours.identity == theirs.identity:
        return False
    if not side.calls_later(theirs) or peer.calls_later(ours):
        return False
    if not peer.history.has_called_from(ours.site):
        return True
    pairs = zip(side.history.between(number, stop - 1), peer.history.between(number, stop - 1), strict=False)
    return all(left.identity != right.identity for left, right in pairs)


def _trace_back(mismatch: Mismatch, histories: list[CollectiveHistory], earlier: list[int]) -> Mismatch:
    """Return the extra collective that caused a mismatch, if there is one, or else the mismatch itself.

    An extra collective completes if the other ranks call one of the same size, so the job may hang only later.
    """
    minority, majority = mismatch.sides[0], mismatch.sides[-1]
    for number in [*earlier, mismatch.number]:
        for suspect, peer in (minority, majority), (majority, minority):
            if _is_extra(suspect, peer, number, mismatch.number):
                sides = mismatch_at(number, histories).sides
                return Mismatch(
                    number, sides, histories, next(side for side in sides if suspect.ranks[0] in side.ranks)
                )
    return mismatch


def _first_digest_mismatch(histories: list[CollectiveHistory], stop: int) -> Mismatch | None:
    """Return the first collective before `stop` at which the ranks' running checksums of their collectives differ."""
    reference: dict[int, int] = {}
    numbers = set()
    for history in histories:
        pairs = zip(history.numbers, history.digests, strict=True)
        numbers.add(next((number for number, digest in pairs if reference.setdefault(number, digest) != digest), stop))
    return mismatch_at(min(numbers), histories) if min(numbers) < stop else None


def match_collectives(histories: list[CollectiveHistory]) -> CollectiveMatch:
    """Compare the collectives of the ranks of one process group."""
    counts = [history.count for history in histories]
    conflict_number, differences = _find_differences(histories)
    stop = conflict_number or min(counts) + 1
    earlier = sorted(number for number in differences if number < stop)[:_MAX_SILENT_MISMATCHES]
    mismatch = None
    if conflict_number or min(counts) < max(counts):
        mismatch = _trace_back(mismatch_at(stop, histories), histories, earlier)
        stop = mismatch.number
    is_conflict = bool(conflict_number or (mismatch and mismatch.extra_side))
    return CollectiveMatch(
        conflict=mismatch if is_conflict else None,
        missing=None if is_conflict else mismatch,
        silent=[mismatch_at(number, histories) for number in earlier if number < stop],
        after_evicted=_first_digest_mismatch(histories, stop),
    )


def _member_histories(group_logs: list[_LogAndTable], job: dict[int, CollectiveLog]) -> Iterator[CollectiveHistory]:
    """Yield the history of each member of a process group. It is empty for a member that called no collective in it."""
    group = group_logs[0][0]
    by_rank = {log.rank: (log, table) for log, table in group_logs}
    for rank in sorted(group.members or job):
        if rank in by_rank:
            yield CollectiveHistory(*by_rank[rank])
        elif rank in job:
            empty_log = replace(job[rank], name=group.name, members=group.members, rows=pack_rows([]), unfinished=0)
            yield CollectiveHistory(empty_log, CollectiveTable())


def _logs_by_job(recording: Recording) -> list[list[_LogAndTable]]:
    """Group the logs by job. Logs in which two processes share a rank mix up two jobs, and are left out."""
    logs = [(log, node.calls) for node in recording.nodes for log in node.calls.logs]
    jobs = group_by(logs, lambda pair: (pair[0].job, pair[0].world_size))
    return [job for job in jobs if len({(log.rank, log.pid) for log, _ in job}) == len({log.rank for log, _ in job})]


@cached_per_recording
def compared_ranks(recording: Recording) -> set[int]:
    """Return the ranks whose collectives can be compared with those of another rank."""
    ranks_by_job = [{log.rank for log, _ in job} for job in _logs_by_job(recording)]
    return set().union(*(ranks for ranks in ranks_by_job if len(ranks) > 1))


@cached_per_recording
def process_groups(recording: Recording) -> list[list[CollectiveHistory]]:
    """Return the histories of the members of every process group that has two or more recorded ranks."""
    groups = []
    for job in _logs_by_job(recording):
        log_of_rank = {log.rank: log for log, _ in job}
        for group_logs in group_by(job, lambda pair: (pair[0].name, *pair[0].members)):
            groups.append(list(_member_histories(group_logs, log_of_rank)))
    return [histories for histories in groups if len(histories) > 1]


@cached_per_recording
def collective_matches(recording: Recording) -> list[CollectiveMatch]:
    """Compare the collectives in every process group."""
    return list(map(match_collectives, process_groups(recording)))


def blocking_mismatches(recording: Recording) -> list[Mismatch]:
    """Return the first incompatible or missing collective of each process group that has one."""
    return [mismatch for match in collective_matches(recording) if (mismatch := match.conflict or match.missing)]
