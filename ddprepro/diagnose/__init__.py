"""Finding the root cause of a failure in a job's log, for `ddprepro diagnose`.

A log passes through five stages:

1. `reading` opens the log, selects the windows that may contain an error, and normalizes them.
2. `parsers` extracts exceptions, process exits, NCCL messages and training steps from each window.
3. `matching` compares them with the signatures in the catalog, and collects them as events.
4. `timeline` splits the events into launches, and sets aside the errors that a launch survived.
5. `root_cause` finds the first failure of the last launch, and `notes` builds the `Diagnosis` around it.
"""

from collections.abc import Iterable, Sequence

from ddprepro.catalog.selection import CatalogItem, built_in_known_errors
from ddprepro.diagnose.matching.matcher import KEYWORDS, Matcher
from ddprepro.diagnose.model import Diagnosis, Match, ProcessExit
from ddprepro.diagnose.notes import build_diagnosis
from ddprepro.diagnose.reading.launch_markers import LaunchMarkers, find_markers
from ddprepro.diagnose.reading.open_logs import LogSource, text_source
from ddprepro.diagnose.reading.prefilter import Prefilter, read_windows
from ddprepro.diagnose.timeline.launches import find_launches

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
    markers: dict[int, LaunchMarkers] = {}
    for window in prefilter.select(find_markers(read_windows(sources), markers), lambda: len(matcher.failed_ranks)):
        matcher.examine(window).first_line_repeats.update(markers[window.source_index].repeats_of_first_line(window))
    return build_diagnosis(find_launches(matcher.files, markers), catalog, prefilter.skipped_repeats)


def diagnose_text(text: str, catalog: Sequence[CatalogItem], recorded_exit: ProcessExit | None = None) -> Diagnosis:
    return diagnose_sources([text_source(text)], catalog, recorded_exit)
