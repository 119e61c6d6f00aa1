"""Comparing what the ranks' NCCL watchdogs printed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ddprepro.diagnose.model import Sighting
from ddprepro.diagnose.reading.log_window import Passage
from ddprepro.text import name_ranks

# The rank in these lines counts within the group; only the line's label gives the rank in the job.
_GROUP = r"\[(?:PG (?:ID \d+ PG GUID )?(?P<group>\w{1,64}) ?(?:\([^)\n]{0,80}\))? )?Rank (?P<rank>\d{1,6})\] "
_TIMED_OUT = (
    _GROUP + r"Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=(?P<number>\d{1,12}), "
    r"OpType=(?P<operation>\w{1,40}),(?: NumelIn=(?P<size>\d{1,20}),)?"
)
_PROGRESS = _GROUP + r"[^\n\[]{0,300}?[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,12})"
_UNNUMBERED = (
    r"\[rank=(?P<rank>\d{1,6})\][^\n]{0,100}Operation timed out after"
    r"|Aborting process on rank (?P<aborted>\d{1,6}) due to timeout"
)
# The sides of these differ by design.
_ASYMMETRIC = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_MAX_NAMED = 4


@dataclass(frozen=True, order=True)
class _Work:
    number: int
    operation: str
    size: str | None = field(compare=False)

    @property
    def identity(self) -> tuple[str, str | None]:
        return self.operation, self.size if self.operation in _SAME_SIZE else None

    def describe(self) -> str:
        return self.operation + (f" of {int(self.size):,} element{'s' * (self.size != '1')}" if self.size else "")


class Watchdogs:
    def __init__(self) -> None:
        self.first: Sighting | None = None
        self._timed_out: set[int] = set()
        self._work: dict[int, _Work] = {}  # the earliest of each rank's that timed out
        self._enqueued: dict[int, int] = {}
        self._groups: set[str] = set()
        self._has_subgroups = False

    def read(self, passage: Passage) -> None:
        for rank, found in self._lines(passage, "Watchdog caught", _TIMED_OUT):
            work = _Work(int(found["number"]), found["operation"], found["size"])
            self._work[rank] = min(work, self._work.get(rank, work))
            self._timed_out.add(rank)
            self.first = self.first or passage.sighting(passage.position(found.start("operation")))
        for rank, found in self._lines(passage, "ast enqueued", _PROGRESS):
            self._enqueued.setdefault(rank, int(found["enqueued"]))
            self._groups.add(found["group"] or "0")
        self._timed_out.update(rank for rank, _ in self._lines(passage, " time", _UNNUMBERED))

    def _lines(self, passage: Passage, cue: str, pattern: str) -> Iterator[tuple[int, re.Match[str]]]:
        for found in re.finditer(pattern, passage.text) if cue in passage.text else ():
            in_group = int(found["rank"] or found["aborted"])
            label = passage.rank_at(passage.position(found.end() - 1))
            self._has_subgroups |= label not in (None, in_group)
            yield in_group if label is None else label, found

    @property
    def rank_count(self) -> int:
        return len(self._timed_out) + len(self._enqueued)

    @property
    def _is_one_group(self) -> bool:
        """Each group numbers its own work, so the numbers of two cannot be compared."""
        return len(self._groups) <= 1 and not self._has_subgroups

    @property
    def disagree(self) -> bool:
        """Whether two ranks timed out in different collectives at one number."""
        at_number = defaultdict(set)
        for work in self._work.values():
            if work.operation not in _ASYMMETRIC:
                at_number[work.number].add(work.identity)
        return self._is_one_group and any(len(calls) > 1 for calls in at_number.values())

    def facts(self, has_every_line: bool) -> list[str]:
        facts = self._who_waited_where()
        if not self._is_one_group:
            return [*facts, "These lines come from more than one process group, so their numbers cannot be compared."]
        if self.disagree:
            return [*facts, "Ranks of one group that make different calls at one number cannot meet."]
        return facts + list(self._suspects(has_every_line))

    def _who_waited_where(self) -> list[str]:
        ranks = defaultdict(list)
        for rank, work in sorted(self._work.items(), key=lambda item: (item[1], item[0])):
            ranks[f"collective {work.number}, {work.describe()}"].append(rank)
        facts = [f"{name_ranks(some).capitalize()} timed out in {work}." for work, some in ranks.items()]
        if not facts and self._timed_out:
            return [f"{name_ranks(self._timed_out).capitalize()} timed out."]
        return facts[:_MAX_NAMED] + [f"Other ranks timed out in {len(facts) - _MAX_NAMED} more."] * (
            len(facts) > _MAX_NAMED
        )

    def _suspects(self, has_every_line: bool) -> Iterator[str]:
        numbers = {work.number for work in self._work.values() if work.operation not in _ASYMMETRIC}
        first = min(numbers, default=None)
        absent = [
            rank
            for rank, enqueued in self._enqueued.items()
            if first is not None and enqueued < first and rank not in self._timed_out
        ]
        silent = set(range(max(self._timed_out, default=0))) - self._timed_out - set(self._enqueued)
        if absent:
            yield f"{name_ranks(absent).capitalize()} had not entered collective {first}: look there first."
        elif len(numbers) > 1:
            behind = [rank for rank, work in self._work.items() if work.number == first]
            yield f"Behind the rest, if all are in one group: {name_ranks(behind)}. Look there first."
        # A paste of one or two ranks' lines says nothing of the others.
        elif has_every_line and 0 < len(silent) <= len(self._timed_out):
            yield f"No time-out from {name_ranks(silent)}. If this is the whole job's log, look there first."
