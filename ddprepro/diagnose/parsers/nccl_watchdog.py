"""Comparing the timeout messages of the ranks' NCCL watchdogs, to find a collective mismatch or a rank that is behind.

The rank inside a watchdog message is the rank within its process group. Only the line's prefix has the global rank.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ddprepro.diagnose.events import WatchdogLine
from ddprepro.diagnose.model import Occurrence
from ddprepro.diagnose.reading.log_window import LogWindow
from ddprepro.text import format_ranks

_GROUP = r"\[(?:PG (?:ID \d+ PG GUID )?(?P<group>\w{1,64}) ?(?:\([^)\n]{0,80}\))? )?Rank (?P<rank>\d{1,6})\] "
_TIMEOUT = (
    _GROUP + r"Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=(?P<number>\d{1,12}), "
    r"OpType=(?P<operation>\w{1,40}),(?: NumelIn=(?P<size>\d{1,20}),)?"
)
_LAST_ENQUEUED = _GROUP + r"[^\n\[]{0,300}?[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,12})"
_TIMEOUT_WITHOUT_NUMBER = (
    r"\[rank=(?P<rank>\d{1,6})\][^\n]{0,100}Operation timed out after"
    r"|Aborting process on rank (?P<aborted>\d{1,6}) due to timeout"
)
_ASYMMETRIC_OPERATIONS = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")  # these differ between ranks by design
_SAME_SIZE_OPERATIONS = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_MAX_LISTED_COLLECTIVES = 4


@dataclass(frozen=True, order=True)
class _TimedOutCollective:
    """The collective in which a rank timed out. `number` is its sequence number in its process group."""

    number: int
    operation: str
    size: str | None = field(compare=False)

    def describe(self) -> str:
        if not self.size:
            return self.operation
        return f"{self.operation} of {int(self.size):,} {'element' if self.size == '1' else 'elements'}"


def find_watchdog_lines(window: LogWindow) -> Iterator[WatchdogLine]:
    """Yield what the watchdogs printed. A window without a pattern's keyword is not searched for it."""
    patterns = {"Watchdog caught": _TIMEOUT, "ast enqueued": _LAST_ENQUEUED, " time": _TIMEOUT_WITHOUT_NUMBER}
    for keyword, pattern in patterns.items():
        for match in re.finditer(pattern, window.text) if keyword in window.text else ():
            group_rank = int(match["rank"] or match["aborted"])
            position = window.position(match.end() - 1)
            prefix_rank = window.line_at(position).rank
            if window.is_in_core(position):
                rank = group_rank if prefix_rank is None else prefix_rank
                yield WatchdogLine(window.occurrence(position), rank, rank != group_rank, match.groupdict())


class WatchdogReports:
    """What the NCCL watchdogs of all the ranks printed in one launch."""

    def __init__(self, lines: list[WatchdogLine]) -> None:
        self.first_timeout: Occurrence | None = None
        self._timed_out: set[int] = set()
        self._collectives: dict[int, _TimedOutCollective] = {}  # each rank's earliest collective that timed out
        self._last_enqueued: dict[int, int] = {}
        self._groups: set[str] = set()
        self._has_subgroups = any(line.is_in_subgroup for line in lines)
        for line in sorted(lines, key=lambda line: line.where.quote):
            self._add(line)

    def _add(self, line: WatchdogLine) -> None:
        fields = line.fields
        if enqueued := fields.get("enqueued"):
            self._last_enqueued.setdefault(line.rank, int(enqueued))
            self._groups.add(fields["group"] or "0")
            return
        self._timed_out.add(line.rank)
        if number := fields.get("number"):
            collective = _TimedOutCollective(int(number), str(fields["operation"]), fields["size"])
            self._collectives[line.rank] = min(collective, self._collectives.get(line.rank, collective))
            self.first_timeout = self.first_timeout or line.where

    @property
    def is_in_first_collective(self) -> bool:
        """Return True if a rank timed out in the first collective of its process group."""
        return any(collective.number <= 1 for collective in self._collectives.values())

    @property
    def all_have_timed_out(self) -> bool:
        """Return True if several ranks timed out, and the log shows no rank that did not."""
        ranks = {*range(max(self._timed_out, default=0) + 1), *self._last_enqueued}
        return len(ranks) > 1 and ranks == self._timed_out

    @property
    def _is_single_group(self) -> bool:
        """Return True if the sequence numbers can be compared. Each process group counts its own collectives."""
        return len(self._groups) <= 1 and not self._has_subgroups

    @property
    def has_mismatch(self) -> bool:
        """Return True if two ranks timed out in different collectives that have the same sequence number."""
        by_number = defaultdict(set)
        for collective in self._collectives.values():
            if collective.operation not in _ASYMMETRIC_OPERATIONS:
                size = collective.size if collective.operation in _SAME_SIZE_OPERATIONS else None
                by_number[collective.number].add((collective.operation, size))
        return self._is_single_group and any(len(variants) > 1 for variants in by_number.values())

    def facts(self, has_every_line: bool) -> list[str]:
        """Return sentences that say where each rank timed out, and what can be concluded from that."""
        facts = list(self._describe_timeouts())
        if not self._is_single_group:
            facts.append("The ranks are in different process groups, so their collectives cannot be compared.")
        elif self.has_mismatch:
            facts.append("This is a collective mismatch. Every rank must call the same collectives in the same order.")
        else:
            facts += self._describe_suspects(has_every_line)
        return facts

    def _describe_timeouts(self) -> Iterator[str]:
        ranks_by_collective = defaultdict(list)
        for rank, collective in sorted(self._collectives.items(), key=lambda item: (item[1], item[0])):
            ranks_by_collective[f"collective {collective.number} ({collective.describe()})"].append(rank)
        for description, ranks in list(ranks_by_collective.items())[:_MAX_LISTED_COLLECTIVES]:
            yield f"{format_ranks(ranks).capitalize()} timed out in {description}."
        if (unlisted := len(ranks_by_collective) - _MAX_LISTED_COLLECTIVES) > 0:
            yield f"Other ranks timed out in other collectives ({unlisted} more)."
        if self._timed_out and not self._collectives:
            yield f"{format_ranks(self._timed_out).capitalize()} timed out."

    def _describe_suspects(self, has_every_line: bool) -> Iterator[str]:
        """Name the ranks that the others were probably waiting for.

        A rank that printed nothing is named only if at least as many ranks timed out. A paste with the lines of one
        or two ranks says nothing about the rest.
        """
        collectives = self._collectives
        numbers = {call.number for call in collectives.values() if call.operation not in _ASYMMETRIC_OPERATIONS}
        first = min(numbers, default=None)
        enqueued_fewer = {rank for rank, last in self._last_enqueued.items() if first is not None and last < first}
        silent = set(range(max(self._timed_out, default=0))) - self._timed_out - set(self._last_enqueued)
        if absent := enqueued_fewer - self._timed_out:
            yield f"Check {format_ranks(absent)} first, which had not entered collective {first}."
        elif len(numbers) > 1:
            behind = format_ranks(rank for rank, collective in collectives.items() if collective.number == first)
            yield f"If there is one process group, check {behind} first, which timed out in an earlier collective."
        elif has_every_line and 0 < len(silent) <= len(self._timed_out):
            yield f"If this is the whole job's log, check {format_ranks(silent)} first, which reported no timeout."
