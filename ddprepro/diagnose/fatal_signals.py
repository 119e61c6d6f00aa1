"""Finding which processes failed first, among all the process exits that a log reports, and matching their signals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddprepro.catalog.selection import CatalogItem
from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.model import Occurrence, ProcessExit
from ddprepro.text import format_ranks


def _with_best_label(exits: list[ProcessExit]) -> list[ProcessExit]:
    """Keep the exits that use one type of label, and prefer the global rank.

    A log may report the same process by its local rank, its rank and its Slurm task. It must be counted once.
    """
    label = min(exits, key=lambda report: (report.rank is None, report.label != "rank {}")).label
    return [report for report in exits if report.label == label]


def _describe_signal(signal: str, exits: list[ProcessExit]) -> str:
    label = exits[0].label
    ranks = {report.rank for report in exits if report.rank is not None}
    if len(ranks) > 1:
        label = label.replace(" {}", "es {}" if label.startswith("process") else "s {}")
    subject = label.format(format_ranks(ranks).partition(" ")[2])
    verb = "were" if len(ranks) > 1 or label.startswith("tasks") else "was"
    return f"{subject[0].upper()}{subject[1:]} {verb} killed by {signal}."


class ProcessExits:
    """The process exits of one launch. Ctrl-C is not among them, because it is never the cause of a failure.

    If no launcher says which process failed first, SIGTERM is ignored. In a launcher's list of failed processes, it
    only marks those that the launcher killed itself.
    """

    def __init__(self, errors: Sequence[ErrorEvent]) -> None:
        self._places: dict[ProcessExit, Occurrence] = {}
        for error in errors:
            if error.exit and error.kind == "exit":
                self._places.setdefault(error.exit, error.where)
        first_exits = [report for report in self._places if report.failed_first]
        by_signal = defaultdict(list)
        for report in first_exits or [report for report in self._places if report.signal != "SIGTERM"]:
            if report.signal:
                by_signal[report.signal].append(report)
        self._by_signal = {signal: _with_best_label(reports) for signal, reports in by_signal.items()}
        self.facts = {signal: _describe_signal(signal, reports) for signal, reports in self._by_signal.items()}

    @property
    def first_report(self) -> Occurrence | None:
        """Return the first report of a signal, or else that of the process that failed first."""
        reports = sorted(
            self._places, key=lambda report: (report.signal not in self._by_signal, not report.failed_first)
        )
        return self._places[reports[0]] if reports else None

    @property
    def first_failed_rank(self) -> ProcessExit | None:
        """Return the exit of the rank that, according to the launcher, was the first to exit with an error status."""
        failed = [report for report in self._places if report.failed_first and not report.signal]
        failed = [report for report in failed if report.rank is not None]
        return _with_best_label(failed)[0] if failed else None

    def signal_matches(self, catalog: Sequence[CatalogItem]) -> Iterator[ErrorEvent]:
        """Yield a match for each signal that started the failure."""
        for signal, reports in self._by_signal.items():
            for item in catalog:
                if item.record.signature and (confidence := item.record.signature.signals.get(signal)):
                    for report in reports:
                        where = self._places[report]
                        where = where if report.rank is None else replace(where, rank=report.rank)
                        yield ErrorEvent(where, Severity.REPORTED, item, confidence, may_follow=True)
