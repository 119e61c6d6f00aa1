"""Finding which processes failed first, among all the process exits that a log reports, and matching their signals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ddprepro.catalog.selection import CatalogItem
from ddprepro.diagnose.matching.collected_errors import Observations
from ddprepro.diagnose.model import ProcessExit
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


def _exits_in_log_order(observations: Observations) -> list[ProcessExit]:
    return sorted(observations.exits, key=lambda report: observations.exits[report].quote)


def first_failed_rank(observations: Observations) -> ProcessExit | None:
    """Return the exit of the rank that, according to the launcher, was the first to exit with an error status."""
    exits = _exits_in_log_order(observations)
    failed = [report for report in exits if report.failed_first and not report.signal and report.rank is not None]
    return _with_best_label(failed)[0] if failed else None


def add_signal_matches(observations: Observations, catalog: Sequence[CatalogItem]) -> list[str]:
    """Add a match for each signal that started the failure, and return a sentence about each of these signals.

    If no launcher says which process failed first, SIGTERM is ignored. In a launcher's list of failed processes, it
    only marks those that the launcher killed itself.
    """
    exits = _exits_in_log_order(observations)
    first_exits = [report for report in exits if report.failed_first]
    by_signal = defaultdict(list)
    for report in first_exits or [report for report in exits if report.signal != "SIGTERM"]:
        if report.signal:
            by_signal[report.signal].append(report)
    sentences = []
    for signal, reports in by_signal.items():
        reports = _with_best_label(reports)
        sentences.append(_describe_signal(signal, reports))
        for item in catalog:
            if item.record.signature and (confidence := item.record.signature.signals.get(signal)):
                for report in reports:
                    occurrence = observations.exits[report]
                    rank = occurrence.rank if report.rank is None else report.rank
                    observations.add_match(item, confidence, replace(occurrence, rank=rank), may_follow=True)
                observations.matches[item.id].facts.append(sentences[-1])
    return sentences
