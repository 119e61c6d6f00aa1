"""Finding the root cause of a failure in a job's log, for `ddprepro diagnose`.

A log passes through four stages:

1. `reading` opens the log, selects the windows that may contain an error, and normalizes them.
2. `parsers` extracts exceptions, process exits and NCCL messages from each window.
3. `matching` compares them with the signatures in the catalog, and collects the results.
4. `root_cause` separates the root cause from secondary errors, and builds the `Diagnosis`.
"""

from collections.abc import Iterable, Sequence

from ddprepro.catalog.selection import CatalogItem, built_in_known_errors
from ddprepro.diagnose.matching.matcher import KEYWORDS, Matcher
from ddprepro.diagnose.model import Diagnosis, Match, ProcessExit
from ddprepro.diagnose.reading.open_logs import LogSource, text_source
from ddprepro.diagnose.reading.prefilter import Prefilter
from ddprepro.diagnose.root_cause import RootCauseAnalysis

__all__ = ["Diagnosis", "Match", "diagnose_sources", "diagnose_text"]


def diagnose_sources(
    sources: Iterable[LogSource], catalog: Sequence[CatalogItem], recorded_exit: ProcessExit | None = None
) -> Diagnosis:
    """Diagnose the logs of one job. The built-in known errors are tried even if `catalog` does not include them.

    `recorded_exit` is a process exit that the caller observed, and that the logs may not mention.
    """
    given_ids = {item.id for item in catalog}
    catalog = [*catalog, *(item for item in built_in_known_errors() if item.id not in given_ids)]
    matcher = Matcher(catalog, recorded_exit)
    prefilter = Prefilter(matcher.messages, KEYWORDS)
    for window in prefilter.windows(sources, ranks_seen=lambda: matcher.observations.rank_count):
        matcher.examine(window)
    return RootCauseAnalysis(matcher.observations, catalog, prefilter.skipped_repeats).diagnosis()


def diagnose_text(text: str, catalog: Sequence[CatalogItem], recorded_exit: ProcessExit | None = None) -> Diagnosis:
    return diagnose_sources([text_source(text)], catalog, recorded_exit)
