"""The HTML report of `compare`."""

import math
from pathlib import Path

from ddprepro.compare.report import CompareReport, ModuleError
from ddprepro.html_report.charts import curves
from ddprepro.html_report.findings import findings_to_show
from ddprepro.html_report.rendering import render_page
from ddprepro.html_report.sources import Sources
from ddprepro.masking import Masker

_DECADES_BELOW = 3  # A bar starts at a thousandth of the tolerance,
_DECADES_ABOVE = 7  # and ends at ten million times the tolerance.
_KIND_NAMES = {
    "other_weights": "weights and buffers that the optimizer does not train",
    "optimizer_state": "optimizer state",
    "unclipped_gradients": "gradients before clipping",
}


def _bar_percent(error: ModuleError) -> float:
    """Return the length of a module's bar on a logarithmic scale."""
    decades = math.log10(error.share_of_tolerance) + _DECADES_BELOW if error.share_of_tolerance else 0
    return round(min(100, max(0, 100 * decades / (_DECADES_BELOW + _DECADES_ABOVE))), 1)


def _first_not_finite(values: dict[int, tuple[float | None, float | None]], run: int) -> int | None:
    """Return the first step at which a run has a value that a chart cannot show."""
    return next((step for step, pair in values.items() if not math.isfinite(pair[run] or 0)), None)


def comparison_page(report: CompareReport, masker: Masker) -> str:
    details = report.details
    marked_step = report.first_difference.step if report.first_difference else None
    series = {
        "Loss": {values.step: values.losses for values in details.steps},
        "Gradient norm": {values.step: values.gradient_norms for values in details.steps},
    }
    return render_page(
        "comparison.html",
        masker,
        report=report,
        findings=findings_to_show(report.findings, report.advice, Sources(details.frames, Path(), masker)),
        marked_step=marked_step,
        series=series,
        curves=curves,
        first_not_finite=_first_not_finite,
        kind=_KIND_NAMES.get(details.kind, details.kind),
        bar_percent=_bar_percent,
        tolerance_percent=100 * _DECADES_BELOW / (_DECADES_BELOW + _DECADES_ABOVE),
    )
