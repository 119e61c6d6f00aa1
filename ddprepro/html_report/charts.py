"""Draws one value of both runs by step, as SVG. The page's style sheet gives the chart its colours and lines."""

import math
from typing import Any

import pygal
from markupsafe import Markup

_MAX_STEP_LABELS = 8
_MAX_STEPS_WITH_DOTS = 25
_MIN_RELATIVE_RANGE = 1e-3  # A smaller range would make rounding noise look like a difference.
_MAX_DRAWN_VALUE = 1e100


def _without_script_and_style(root: Any) -> Any:
    """Remove all but the drawing: pygal's script, style sheet, title and comments, and the text of its tooltips."""
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag in ("defs", "title", "desc") or not isinstance(child.tag, str):
                parent.remove(child)
    root.attrib.pop("id")
    return root


def _is_drawn(value: float | None) -> bool:
    return value is not None and abs(value) < _MAX_DRAWN_VALUE


def curves(values: dict[int, tuple[float | None, float | None]], marked_step: int | None) -> Markup | None:
    """Return the chart of both runs' values by step, with a vertical line at one step. It is None without values."""
    drawn = [value for pair in values.values() for value in pair if value is not None and _is_drawn(value)]
    if not drawn:
        return None
    low, high, steps = min(drawn), max(drawn), list(values)
    margin = max((high - low) / 12, _MIN_RELATIVE_RANGE * max(abs(low), abs(high))) or 1.0
    low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    step_margin = max(0.3, (steps[-1] - steps[0]) / 40)
    chart = pygal.XY(
        width=420,
        height=240,
        margin=8,
        js=[],
        show_legend=False,
        disable_xml_declaration=True,
        range=(low, high),
        xrange=(steps[0] - step_margin, steps[-1] + step_margin),
        x_labels=steps[:: math.ceil(len(steps) / _MAX_STEP_LABELS)],
        x_title="step",
        truncate_label=-1,
        min_scale=3,
        max_scale=6,
        value_formatter=lambda value: f"{value:.5g}",
        style=pygal.style.Style(label_font_size=13, major_label_font_size=13, title_font_size=13),
    )
    for run, dot_size in (1, 6), (0, 3):  # The first run is drawn last, so that both show where they are equal.
        points = [(step, pair[run] if _is_drawn(pair[run]) else None) for step, pair in values.items()]
        has_dots = len(steps) <= _MAX_STEPS_WITH_DOTS
        chart.add("", points, dots_size=dot_size, show_dots=has_dots, allow_interruptions=True)
    if marked_step is not None:
        chart.add("", [(marked_step, low), (marked_step, high)], show_dots=False)
    chart.add_xml_filter(_without_script_and_style)
    return Markup(chart.render())
