"""The HTML report of `run`, `run-all`, `matrix` and `merge`."""

import contextlib
import shlex
from collections.abc import Mapping

from ddprepro.html_report.rendering import render_page
from ddprepro.masking import Masker
from ddprepro.reproduce.formats import result_text
from ddprepro.reproduce.results.model import AnyReport, MatrixReport, Verdict
from ddprepro.reproduce.results.version_changes import compare_versions


def _overall_status(report: AnyReport) -> str:
    if report.failed or report.interrupted:
        return "failed"
    has_result = any(case.verdict is not Verdict.SKIPPED for run in report.runs for case in run.cases)
    return "passed" if has_result else "warning"


def _words_of_commands(report: AnyReport) -> list[str]:
    """Return the arguments and variables of all scripts, since a script may print one that is a secret."""
    words = []
    for script in (script for run in report.runs for case in run.cases for script in case.scripts):
        with contextlib.suppress(ValueError):  # A stored report may have been edited.
            words += shlex.split(script.command)
    return words


def cases_page(report: AnyReport, variables: Mapping[str, str]) -> str:
    """Return the page, with the secrets among `variables` masked. In a single run, the failed cases come first."""
    is_matrix = isinstance(report, MatrixReport)
    rows = list(result_text.matrix_cells(report).items())
    if not is_matrix:
        rows.sort(key=lambda row: result_text.cell_status(row[1][0]) != "failed")
    return render_page(
        "cases.html",
        Masker(_words_of_commands(report), variables),
        report=report,
        is_matrix=is_matrix,
        rows=rows,
        overall=_overall_status(report),
        comparisons=compare_versions(report),
        status=result_text.cell_status,
        text=result_text,
    )
