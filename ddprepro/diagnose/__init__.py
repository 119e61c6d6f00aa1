"""Naming the case behind a log: sources -> scan -> passage -> matching -> findings -> conclusion."""

from collections.abc import Iterable, Sequence

from ddprepro.catalog.selection import CatalogItem, built_in_known_errors
from ddprepro.diagnose.matching.matcher import Matcher
from ddprepro.diagnose.matching.observations import Findings
from ddprepro.diagnose.model import Diagnosis, Match
from ddprepro.diagnose.parsers.process_exits import Ending
from ddprepro.diagnose.reading.prefilter import Scanner
from ddprepro.diagnose.reading.sources import Source, text_source
from ddprepro.diagnose.root_cause import Conclusion

__all__ = ["Diagnosis", "Match", "diagnose_sources", "diagnose_text"]


def diagnose_sources(
    sources: Iterable[Source], cases: Sequence[CatalogItem], recorded_exit: Ending | None = None
) -> Diagnosis:
    """The catalog's entries are always among those tried."""
    given = {known.id for known in cases}
    cases = [*cases, *(entry for entry in built_in_known_errors() if entry.id not in given)]
    matcher = Matcher(cases, recorded_exit)
    scanner = Scanner(matcher.messages, matcher.cues)
    findings = Findings()
    for window in scanner.windows(sources, news=lambda: findings.rank_count):
        matcher.examine(window, findings)
    return Conclusion(findings, cases, scanner.skipped_repeats).diagnosis()


def diagnose_text(text: str, cases: Sequence[CatalogItem], recorded_exit: Ending | None = None) -> Diagnosis:
    return diagnose_sources([text_source(text)], cases, recorded_exit)
