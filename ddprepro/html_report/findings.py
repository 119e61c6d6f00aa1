"""Prepares the findings and the advice for the pages of a job and of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ddprepro.check.hangs.collective_table import OMITTED_COLUMNS_PREFIX, TABLE_ROW_PREFIX
from ddprepro.check.report import CollectiveGrid, Finding
from ddprepro.html_report.sources import Excerpt, Sources


@dataclass(frozen=True)
class ShownFinding:
    """A finding with its source lines. Its table of collectives is in `grid`, or else in `table` as text."""

    finding: Finding
    is_advice: bool
    evidence: list[str]
    excerpt: Excerpt | None
    grid: CollectiveGrid | None
    table: str


def findings_to_show(
    findings: list[Finding], advice: list[Finding], sources: Sources, grids: Sequence[CollectiveGrid | None] = ()
) -> list[ShownFinding]:
    shown = []
    for index, (finding, grid) in enumerate(zip_longest(findings + advice, grids)):
        rows = [line for line in finding.evidence if line.startswith((TABLE_ROW_PREFIX, OMITTED_COLUMNS_PREFIX))]
        evidence = [line for line in finding.evidence if line not in rows]
        excerpt = sources.around(finding.location)
        shown.append(ShownFinding(finding, index >= len(findings), evidence, excerpt, grid, "\n".join(rows)))
    return shown
