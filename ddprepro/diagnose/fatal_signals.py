"""From every report of a process's end to the ones that began the failure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ddprepro.catalog.selection import CatalogItem
from ddprepro.diagnose.matching.observations import Findings
from ddprepro.diagnose.parsers.process_exits import Ending
from ddprepro.text import name_ranks


def _best_named(endings: list[Ending]) -> list[Ending]:
    """One process is reported by its local rank, its rank and its task, which must not be counted as three."""
    who = min(endings, key=lambda ending: (ending.rank is None, ending.who != "rank {}")).who
    return [ending for ending in endings if ending.who == who]


def _describe(signal: str, endings: list[Ending]) -> str:
    who, ranks = endings[0].who, {ending.rank for ending in endings if ending.rank is not None}
    if len(ranks) > 1:
        who = who.replace(" {}", "es {}" if who.startswith("process") else "s {}")
    return f"{signal} ended {who.format(name_ranks(ranks).partition(' ')[2])}."


def _in_order(findings: Findings) -> list[Ending]:
    return sorted(findings.endings, key=lambda ending: findings.endings[ending].quote)


def first_to_fail(findings: Findings) -> Ending | None:
    """The rank that a launcher says exited with an error."""
    named = [one for one in _in_order(findings) if one.is_verdict and not one.signal and one.rank is not None]
    return _best_named(named)[0] if named else None


def add_deaths(findings: Findings, cases: Sequence[CatalogItem]) -> list[str]:
    """Matches the signals with their entries, and gives a sentence for each."""
    endings = _in_order(findings)
    # Without a verdict, a launcher's list of its dead shows SIGTERM only for those that it ended itself.
    first = [one for one in endings if one.is_verdict] or [one for one in endings if one.signal != "SIGTERM"]
    by_signal = defaultdict(list)
    for ending in first:
        if ending.signal:
            by_signal[ending.signal].append(ending)
    sentences = []
    for signal, same in by_signal.items():
        named = _best_named(same)
        sentences.append(_describe(signal, named))
        for case in cases:
            if case.record.signature and (confidence := case.record.signature.signals.get(signal)):
                for ending in named:
                    sighting = findings.endings[ending]
                    rank = sighting.rank if ending.rank is None else ending.rank
                    findings.add_match(case, confidence, replace(sighting, rank=rank), may_follow=True)
                findings.copies[case.id].facts.append(sentences[-1])
    return sentences
